fn main() -> std::process::ExitCode {
    snowshed::cli::main()
}
