//! The Dockerfile's own commands, run outside a builder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use redoubt_kit::{Invocation, Product, scratch_dir};

use crate::BINARY;

/// The arguments of each `instruction` in the Dockerfile.
fn instructions(instruction: &str) -> Vec<String> {
    let dockerfile = fs::read_to_string("Dockerfile").unwrap().replace("\\\n", "");
    dockerfile.lines().filter_map(|line| Some(line.strip_prefix(instruction)?.strip_prefix(' ')?.to_owned())).collect()
}

fn shell(dir: &Path, script: &str) -> Invocation {
    // Cargo sets these for a test. Build scripts watch them, so a nested build would otherwise start from scratch.
    let names = std::env::vars_os().map(|(name, _)| name.display().to_string());
    let ours = |name: &String| ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|start| name.starts_with(start));
    let unset = names.filter(ours).map(|name| format!("--unset={name}"));
    Product::at("env").command(unset).arg("-C").arg(dir).args(["sh", "-c", script])
}

/// Lays out the image around `binary`, and runs its entry point with nothing but the image's own libraries.
fn assert_image_runs(binary: &Path) {
    let build = scratch_dir();
    let root = build.path().join("rootfs");
    fs::create_dir_all(build.path().join("target/release")).unwrap();
    symlink(binary, build.path().join("target/release/redoubt")).unwrap();
    fs::copy("LICENSE", build.path().join("LICENSE")).unwrap();
    shell(build.path(), &instructions("RUN")[1]).env("ROOTFS", &root).run().assert_success();

    for source in instructions("COPY").iter().filter(|copy| copy.starts_with("--from=build")) {
        let source = source.rsplit(' ').nth(1).unwrap();
        assert!(build.path().join(&source[1..]).is_dir(), "{source} is not built");
    }
    assert!(fs::read_to_string(root.join("etc/ssl/certs/ca-certificates.crt")).unwrap().contains("CERTIFICATE"));
    let user = &instructions("USER")[0];
    assert!(!user.starts_with('0') && fs::read_to_string(root.join("etc/passwd")).unwrap().contains(user));

    let libraries = shell(&root, "find . -name '*.so*'").run().stdout;
    let libraries = Vec::from_iter(libraries.lines().map(|library| root.join(library)));
    let loader = libraries.iter().find(|library| library.to_str().unwrap().contains("/ld-")).unwrap();
    let search = std::env::join_paths(libraries.iter().map(|library| library.parent().unwrap())).unwrap();
    let load = || Product::at(loader).command(["--inhibit-cache", "--library-path"]).arg(&search);
    let [entry_point, command] =
        ["ENTRYPOINT", "CMD"].map(|name| serde_json::from_str::<Vec<String>>(&instructions(name)[0]).unwrap());
    let program = root.join(&entry_point[0][1..]);

    let linked = load().arg("--list").arg(&program).run();
    for line in linked.assert_success().stdout.lines().filter(|line| line.contains("=>")) {
        assert!(line.contains(root.to_str().unwrap()), "a library is not in the image: {line}");
    }
    // `--check` listens nowhere. The default command is open to the network, so it must insist on authentication.
    let check = || load().arg(&program).args(&command).arg("--check");
    check().run().assert_refused(&["authenticate"]);
    check().env("REDOUBT_ALLOW_UNAUTHENTICATED", "true").run().assert_success();
}

#[test]
fn the_image_has_all_that_the_binary_needs() {
    assert_image_runs(Path::new(BINARY));
}

#[test]
fn the_build_context_has_all_that_the_build_reads() {
    let ignore = fs::read_to_string(".dockerignore").unwrap();
    let allowed = Vec::from_iter(ignore.lines().filter_map(|line| line.strip_prefix('!')));
    let context = scratch_dir();
    Product::at("cp").command(["-r", "--parents"]).args(&allowed).arg(context.path()).run().assert_success();
    let metadata = format!("'{}' metadata --locked --offline --no-deps --format-version 1", env!("CARGO"));
    shell(context.path(), &metadata).run().assert_success();

    // The compiler lists the files that went into a crate, those of `include_str!` too.
    let deps = fs::read_dir(Path::new(BINARY).with_file_name("deps")).unwrap().map(|entry| entry.unwrap().path());
    let is_library =
        |path: &PathBuf| path.to_str().is_some_and(|path| path.contains("/libredoubt-") && path.ends_with(".rlib"));
    let library = deps.filter(is_library).max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();
    let name = library.file_stem().unwrap().to_str().unwrap().replacen("lib", "", 1);
    let sources = fs::read_to_string(library.with_file_name(format!("{name}.d"))).unwrap();
    let sources = Vec::from_iter(sources.lines().filter_map(|line| line.strip_suffix(':')));
    assert!(sources.contains(&"src/lib.rs"));
    for source in sources.into_iter().filter(|source| !source.contains("/build/")) {
        let source = source.strip_prefix(concat!(env!("CARGO_MANIFEST_DIR"), "/")).unwrap_or(source);
        assert!(context.path().join(source).exists(), ".dockerignore leaves out {source}");
    }
}

#[test]
#[ignore = "makes a release build; CI runs it, and so does --include-ignored"]
fn the_build_command_makes_a_binary_that_runs_in_the_image() {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let build = shell(Path::new("."), &instructions("RUN")[0]).time_limit(std::time::Duration::from_secs(3600));
    build.run().assert_success();
    assert_image_runs(&target.join("release/redoubt"));
}
