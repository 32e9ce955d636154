//! A cluster with TLS and tokens: each refusal, for every RPC, and credentials that change.

mod conditions;
mod exposure;
mod monitoring;
mod refusals;
mod revocation;
mod rotation;
pub mod site;
mod slots;
mod tenants;

use self::site::Site;

#[tokio::test(flavor = "multi_thread")]
async fn every_caller_gets_what_it_was_granted_and_no_more() {
    let site = Site::start(1).await;
    crate::clients::bindings::take_tls_and_a_token_from_the_environment(&site).await;
    refusals::of_every_rpc(&site).await;
    refusals::of_every_route(&site).await;
    refusals::of_other_sessions(&site).await;
    refusals::past_limits(&site).await;
    refusals::as_commands_word_them(&site).await;
    refusals::of_another_clusters_node(&site).await;
    tenants::see_their_own_keys_alone(&site).await;
    conditions::limit_rows_and_columns(&site).await;
    tenants::see_no_more_through_the_gateway(&site).await;
    site.assert_no_secret_is_logged();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn tokens_and_certificates_are_replaced_while_it_runs() {
    let mut site = Site::start(3).await;
    rotation::of_tokens(&site).await;
    rotation::of_the_authority(&mut site).await;
    site.assert_no_secret_is_logged();
}

#[tokio::test(flavor = "multi_thread")]
async fn access_fails_closed() {
    let mut site = Site::start(1).await;
    revocation::of_tokens_in_a_broken_file(&site).await;
    exposure::of_other_tenants(&mut site).await;
    exposure::of_columns_after_a_cascade(&site).await;
    revocation::of_an_authority_among_broken_files(&site).await;
    site.assert_no_secret_is_logged();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: make test-long"]
async fn prometheus_answers_every_query_of_the_dashboard_and_the_alerts() {
    let site = Site::start(1).await;
    monitoring::by_grpc(&site).await;
    monitoring::by_prometheus(&site).await;
    monitoring::by_log(&site);
}
