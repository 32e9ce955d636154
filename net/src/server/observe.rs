//! What every member answers about itself: probes, metrics, gRPC health and reflection.

use std::path::PathBuf;
use std::sync::Arc;

use axum::routing::get;
use hyper::StatusCode;
use hyper::header::CONTENT_TYPE;
use parking_lot::Mutex;
use tonic::Status;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{self, HealthServer};
use tonic_health::server::{HealthReporter, HealthService};

use super::authorizer::Authorizer;
use super::{Role, error_response};
use crate::metrics::Scrape;

pub struct Observer<R> {
    role: Arc<R>,
    authorizer: Arc<Authorizer>,
    data_dir: PathBuf,
    health: HealthReporter,
    reported: Mutex<Option<ServingStatus>>,
}

impl<R: Role> Observer<R> {
    pub fn new(role: Arc<R>, authorizer: Arc<Authorizer>, data_dir: PathBuf) -> Self {
        Self {
            role,
            authorizer,
            data_dir,
            health: HealthReporter::new(),
            reported: Mutex::default(),
        }
    }

    pub fn add_routes(self: &Arc<Self>, routes: Routes) -> Routes {
        let role = self.role.clone();
        let this = self.clone();
        let ready = move || async move {
            match role.unreadiness() {
                None => (StatusCode::OK, "ok\n".to_owned()),
                Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
            }
        };
        let metrics =
            move || async move { ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], this.metrics()) };
        let router = routes
            .into_axum_router()
            .route("/healthz", get(|| async { "ok\n" }))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .fallback(async || {
                let advice = "there is no such route here. Nodes list theirs at /v1/openapi.yaml";
                error_response(&Status::unimplemented(advice))
            })
            .method_not_allowed_fallback(async || {
                let refusal = error_response(&Status::invalid_argument(
                    "this route does not take that method: use GET",
                ));
                (StatusCode::METHOD_NOT_ALLOWED, refusal)
            });
        let reflection = || {
            let described = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(watchd_proto::pb::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
            let services = R::SERVICES.iter().chain([&health_server::SERVICE_NAME]);
            services.fold(described, |described, service| described.with_service_name(*service))
        };
        Routes::from(router)
            .add_service(HealthServer::new(HealthService::from_health_reporter(
                self.health.clone(),
            )))
            .add_service(reflection().build_v1().expect("the build made the descriptors"))
            .add_service(reflection().build_v1alpha().expect("the build made the descriptors"))
    }

    pub async fn report_health(&self) {
        let status =
            self.role.unreadiness().map_or(ServingStatus::Serving, |_| ServingStatus::NotServing);
        if self.reported.lock().replace(status) != Some(status) {
            for service in R::SERVICES.iter().chain([&""]) {
                self.health.set_service_status(service, status).await;
            }
        }
    }

    fn metrics(&self) -> String {
        let scrape = Scrape::default();
        let build = [([env!("CARGO_PKG_VERSION"), R::NAME], 1.0)];
        scrape.gauges("watchd_build_info", "Always 1", ["version", "role"], build);
        scrape.flag(
            "watchd_ready",
            "1 while /readyz answers 200",
            self.role.unreadiness().is_none(),
        );
        if let Ok(disk) = rustix::fs::statvfs(&self.data_dir) {
            let bytes = |blocks: u64| blocks as f64 * disk.f_frsize as f64;
            scrape.gauge(
                "watchd_disk_free_bytes",
                "Room on the data directory's disk",
                bytes(disk.f_bavail),
            );
            scrape.gauge(
                "watchd_disk_size_bytes",
                "Size of the data directory's disk",
                bytes(disk.f_blocks),
            );
        }
        self.authorizer.measure(&scrape);
        self.role.measure(&scrape);
        scrape.text()
    }
}
