//! Puts PostgreSQL's parser before LZ4, which RocksDB uses, on the linker's command line.
//!
//! Both archives bundle xxHash, and the parser's copy has every function of LZ4's and more. A linker
//! that meets LZ4's first takes one function from it, takes the parser's for the rest, and finds
//! duplicates. In this order it takes only the parser's. rustc lists a crate's own libraries before
//! those of its dependencies, and this crate depends on both.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The `pg_query` crate builds the archive, and Cargo passes on where it is.
    println!("cargo::rustc-link-lib=static:-bundle=pg_query");
}
