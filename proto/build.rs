//! Generates the gRPC code. protox compiles the `.proto` files, so protoc is not needed.

use std::path::PathBuf;

use protox::prost::Message;

const FILES: [&str; 11] = [
    "vocabulary",
    "admin",
    "cluster",
    "coordinator",
    "data",
    "gateway",
    "group",
    "membership",
    "peer",
    "raft",
    "sink",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=watchd");
    let descriptors = protox::compile(FILES.map(|file| format!("watchd/v1/{file}.proto")), ["."])?;
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .codec_path("crate::transport::Codec")
        .bytes(".")
        .btree_map(".")
        // The Raft log stores these as JSON, so a field's name is part of its format.
        .type_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)]")
        .message_attribute(".", "#[serde(default)]")
        .compile_fds(descriptors)?;
    Ok(())
}
