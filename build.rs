//! Compiles the API without protoc. The same descriptors serve reflection and `--json`.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_files([
        "redoubt/v1/recovery.proto",
        "redoubt/v1/relay.proto",
        "redoubt/v1/backup.proto",
        "redoubt/v1/undo.proto",
    ])?;
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out_dir.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    // These carry URIs with passwords, so they must not be printable.
    let secret = [
        "StartApply",
        "ReadMeta",
        "Inspect",
        "Seal",
        "StartRelay",
        "ReloadRelay",
        "StartBackup",
        "StartRestore",
        "StartDrill",
        "ListBackups",
        "CheckBackups",
        "DeleteBackup",
        "GetReadiness",
        "StartUndo",
        "GetHistory",
        "GetActivity",
    ]
    .map(|call| format!(".redoubt.v1.{call}Request"));
    tonic_prost_build::configure()
        .btree_map(".")
        .build_transport(false)
        .skip_debug(secret)
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
