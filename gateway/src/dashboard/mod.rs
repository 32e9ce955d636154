//! The dashboard's files. It draws what `/v1/status` says, once a second.

use axum::Router;
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::routing::get;

use crate::http::answer;

/// Nothing from elsewhere, and no way for a string to become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/dashboard/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/dashboard/main.js", SCRIPT, include_str!("main.js")),
    ("/dashboard/panels.js", SCRIPT, include_str!("panels.js")),
    ("/dashboard/sections.js", SCRIPT, include_str!("sections.js")),
    ("/dashboard/strip.js", SCRIPT, include_str!("strip.js")),
    ("/dashboard/text.js", SCRIPT, include_str!("text.js")),
];

pub fn routes() -> Router {
    FILES.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        let file = move || async move {
            ([(CONTENT_SECURITY_POLICY, POLICY)], answer(content_type, text))
        };
        router.route(path, get(file))
    })
}
