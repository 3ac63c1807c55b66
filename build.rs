//! Generates the gRPC servers from `proto/`, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["base.proto", "controller.proto", "driver.proto", "status.proto"];
    let descriptors = protox::compile(files, ["proto"])?;
    tonic_prost_build::configure().build_client(false).include_file("wire.rs").compile_fds(descriptors)?;
    Ok(())
}
