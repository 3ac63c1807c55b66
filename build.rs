//! Generates the gRPC code from `proto/`, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["base.proto", "controller.proto", "driver.proto", "multiplex.proto", "status.proto"];
    let descriptors = protox::compile(files, ["proto"])?;
    tonic_prost_build::configure().build_transport(false).include_file("wire.rs").compile_fds(descriptors)?;
    Ok(())
}
