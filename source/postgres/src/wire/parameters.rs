//! libpq's parameters through version 18. Each comes from the string, else its service, else its
//! variable.

use super::conninfo::{self, Parameters, invalid};
use super::{PostgresError, service};

/// Looks an environment variable up.
pub(super) type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Each parameter that is acted on or checked, with the variable that stands in for it.
const READ: &[(&str, Option<&str>)] = &[
    ("service", Some("PGSERVICE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("port", Some("PGPORT")),
    ("user", Some("PGUSER")),
    ("password", Some("PGPASSWORD")),
    ("passfile", Some("PGPASSFILE")),
    ("dbname", Some("PGDATABASE")),
    ("options", Some("PGOPTIONS")),
    ("application_name", Some("PGAPPNAME")),
    ("fallback_application_name", None),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_count", None),
    ("tcp_user_timeout", None),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslpassword", None),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslsni", Some("PGSSLSNI")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION")),
    ("scram_client_key", None),
    ("scram_server_key", None),
];

/// None of these asks for protection, or for another server.
const WITHOUT_EFFECT: &[&str] = &[
    // watchd chooses these for each session.
    "client_encoding",
    "replication",
    // No supported server compresses, and watchd writes no secret to a file.
    "sslcompression",
    "sslkeylogfile",
    // For logins that watchd lacks. A server that asks for one of them gets an error.
    "krbsrvname",
    "gsslib",
    "gssdelegation",
    "oauth_issuer",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_scope",
];

pub(super) fn is_known(name: &str) -> bool {
    READ.iter().any(|(known, _)| *known == name) || WITHOUT_EFFECT.contains(&name)
}

/// The parameters that have a value.
pub(super) struct ResolvedParameters(Parameters);

impl ResolvedParameters {
    pub fn gather(text: &str, env: Env<'_>) -> Result<Self, PostgresError> {
        let mut given = conninfo::parse(text)?;
        if let Some(name) = given.keys().find(|name| !is_known(name)) {
            return Err(invalid(format!(
                "`{name}` is not a parameter of libpq: check its spelling"
            )));
        }
        let service = given.get("service").cloned().or_else(|| env("PGSERVICE"));
        if let Some(service) = service.filter(|service| !service.is_empty()) {
            for (name, value) in service::look_up(&service, env)? {
                given.entry(name).or_insert(value);
            }
        }
        for (name, variable) in READ {
            if let Some(value) = variable.and_then(env) {
                given.entry((*name).to_owned()).or_insert(value);
            }
        }
        if env("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
            given.entry("sslmode".into()).or_insert("require".into());
        }
        given.retain(|_, value| !value.is_empty());
        if let Some((name, _)) = given.iter().find(|(_, value)| value.contains('\0')) {
            return Err(invalid(format!("`{name}` holds a NUL character")));
        }
        Ok(Self(given))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        debug_assert!(is_known(name), "{name}");
        self.0.get(name).cloned()
    }

    pub fn number(&self, name: &str) -> Result<Option<i32>, PostgresError> {
        let parsed = self.text(name).map(|text| text.trim().parse()).transpose();
        parsed.map_err(|_| invalid(format!("{} is not a whole number", describe(name))))
    }

    /// What the value stands for among `choices`.
    pub fn choice<T: Copy>(
        &self,
        name: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, PostgresError> {
        let Some(value) = self.text(name) else { return Ok(None) };
        match choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value.trim())) {
            Some((_, chosen)) => Ok(Some(*chosen)),
            None => {
                let words = Vec::from_iter(choices.iter().map(|(word, _)| *word));
                Err(invalid(format!("{} is not one of {}", describe(name), words.join(", "))))
            }
        }
    }
}

/// Names a parameter with its variable, since a value from the environment is easy to overlook.
pub(super) fn describe(name: &str) -> String {
    match READ.iter().find(|(known, _)| *known == name) {
        Some((_, Some(variable))) => format!("`{name}` ({variable})"),
        _ => format!("`{name}`"),
    }
}
