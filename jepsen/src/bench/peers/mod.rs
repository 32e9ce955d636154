//! The systems that watchd is measured against, each with default settings on loopback.

pub mod debezium;
pub mod etcd;
pub mod redis;
pub mod subscription;
