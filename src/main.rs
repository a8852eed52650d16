fn main() -> std::process::ExitCode {
    redoubt::run()
}
