fn main() -> std::process::ExitCode {
    ferrox_cli::main(std::env::args_os()).into()
}
