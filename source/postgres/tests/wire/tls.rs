use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertificateRevocationListParams, DnType,
    GeneralSubtree, IsCa, Issuer, KeyIdMethod, KeyPair, NameConstraints, RevokedCertParams,
    SigningKey,
};
use watchd_postgres::scratch::ScratchPostgres;

use crate::psql;
use crate::support::{ask_both, assert_both_refused, config_for, execute, set_hba};

const IS_ENCRYPTED: &str = "SELECT ssl::text FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

/// Writes `FILE.crt` and `FILE.key` where, and how, the server wants them.
fn save(server: &ScratchPostgres, file: &str, certificate: &Certificate, key: &KeyPair) {
    let owner = server.data_dir().metadata().unwrap();
    for (extension, pem) in [("crt", certificate.pem()), ("key", key.serialize_pem())] {
        let path = server.data_dir().join(file).with_extension(extension);
        fs::write(&path, pem).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        chown(&path, Some(owner.uid()), Some(owner.gid())).unwrap();
    }
}

fn authority(
    server: &ScratchPostgres,
    file: &str,
    mut params: CertificateParams,
) -> Issuer<'static, KeyPair> {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().unwrap();
    save(server, file, &params.self_signed(&key).unwrap(), &key);
    Issuer::new(params, key)
}

fn issue(server: &ScratchPostgres, file: &str, name: &str, issuer: &Issuer<'_, KeyPair>) {
    let key = KeyPair::generate().unwrap();
    save(server, file, &named(name).signed_by(&key, issuer).unwrap(), &key);
}

/// A server certified for `localhost` by `ca`, which also certifies the user `by_cert`.
/// Its pg_hba.conf treats each user as its name says.
async fn tls_server() -> ScratchPostgres {
    let mut server = ScratchPostgres::start(&[]).await.unwrap();
    let ca = authority(&server, "ca", named("ca"));
    issue(&server, "server", "localhost", &ca);
    issue(&server, "client", "by_cert", &ca);
    issue(&server, "stranger", "by_cert", &authority(&server, "other_ca", named("other")));
    for user in ["tls_only", "plain_only", "by_cert", "by_scram"] {
        execute(&server, &format!("CREATE ROLE {user} LOGIN REPLICATION PASSWORD 'secret'")).await;
    }
    execute(&server, "ALTER SYSTEM SET ssl = on").await;
    execute(&server, "ALTER SYSTEM SET ssl_ca_file = 'ca.crt'").await;
    let hba = [
        "host all postgres all trust",
        "hostssl all tls_only all trust",
        "hostnossl all plain_only all trust",
        "hostssl all by_cert all cert",
        "hostssl all by_scram all scram-sha-256",
    ];
    set_hba(&mut server, &hba).await;
    server
}

enum Expect {
    Plain,
    Encrypted,
    Refused(&'static str),
}
use Expect::{Encrypted, Plain, Refused};

/// In `parameters`, `$` stands for the directory of the certificates.
async fn check(server: &ScratchPostgres, cases: &[(&str, Expect)]) {
    for (parameters, expect) in cases {
        println!("{parameters}");
        let parameters = parameters.replace('$', server.data_dir().to_str().unwrap());
        let config = config_for(server, &parameters);
        match expect {
            Plain => assert_eq!(ask_both(&config, IS_ENCRYPTED).await, "false"),
            Encrypted => assert_eq!(ask_both(&config, IS_ENCRYPTED).await, "true"),
            Refused(named) => assert_both_refused(&config, &[named]).await,
        }
    }
}

#[tokio::test]
async fn each_sslmode_means_what_it_does_in_libpq() {
    let cases = [
        ("sslmode=disable", Plain),
        ("sslmode=disable user=tls_only", Refused("pg_hba.conf")),
        ("sslmode=allow", Plain),
        ("sslmode=allow user=tls_only", Encrypted),
        ("sslmode=prefer", Encrypted),
        ("sslmode=prefer user=plain_only", Plain),
        ("sslmode=prefer sslrootcert=$/other_ca.crt", Plain),
        ("sslmode=prefer user=by_scram password=wrong", Refused("check the user and password")),
        ("sslmode=require", Encrypted),
        ("sslmode=require user=by_scram password=secret", Encrypted),
        ("sslmode=require user=plain_only", Refused("pg_hba.conf")),
        ("sslmode=require sslrootcert=$/other_ca.crt", Refused("set sslrootcert")),
        ("sslmode=verify-ca", Refused("set sslrootcert")),
        ("sslmode=verify-ca sslrootcert=$/ca.crt", Encrypted),
        ("sslmode=verify-ca sslrootcert=$/other_ca.crt", Refused("set sslrootcert")),
        ("sslmode=verify-ca sslrootcert=$/absent.crt", Refused("absent.crt")),
        ("sslmode=verify-ca sslrootcert=$/ca.key", Refused("no PEM certificate")),
        ("sslmode=verify-full sslrootcert=$/ca.crt host=localhost", Encrypted),
        ("sslmode=verify-full sslrootcert=$/ca.crt", Refused("subjectAltName")),
        ("sslrootcert=system host=localhost", Refused("set sslrootcert")),
    ];
    check(&tls_server().await, &cases).await;
}

#[tokio::test]
async fn a_client_certificate_logs_in() {
    let cases = [
        ("sslmode=require user=by_cert sslcert=$/client.crt sslkey=$/client.key", Encrypted),
        ("sslmode=require user=by_cert", Refused("set sslcert")),
        ("sslmode=require sslcert=$/client.crt sslkey=$/stranger.key", Refused("fit sslkey")),
        ("sslmode=require sslcert=$/client.crt sslkey=$/client.crt", Refused("PEM key")),
    ];
    check(&tls_server().await, &cases).await;
}

#[tokio::test]
async fn channel_binding_is_used_or_the_login_is_refused() {
    const BOUND: &str = "user=by_scram password=secret channel_binding=require";
    let cases = [
        (BOUND, Encrypted),
        ("user=by_scram password=secret channel_binding=require sslmode=allow", Encrypted),
        ("user=by_scram password=secret channel_binding=disable", Encrypted),
        ("user=by_scram password=wrong channel_binding=require", Refused("check the user")),
        ("channel_binding=require", Refused("cannot be bound")),
        ("channel_binding=require sslmode=disable", Refused("cannot be bound")),
    ];
    let mut server = tls_server().await;
    check(&server, &cases).await;

    // The binding's hash is that of the certificate's signature, and Ed25519 names none.
    for (algorithm, expect) in [
        (&rcgen::PKCS_ECDSA_P384_SHA384, Encrypted),
        (&rcgen::PKCS_ED25519, Refused("cannot be bound")),
    ] {
        let issuer = Issuer::new(named("signer"), KeyPair::generate_for(algorithm).unwrap());
        issue(&server, "server", "localhost", &issuer);
        server.stop().await.unwrap();
        server.resume().await.unwrap();
        check(&server, &[(BOUND, expect), ("user=by_scram password=secret", Encrypted)]).await;
    }
}

#[tokio::test]
async fn a_self_signed_server_is_its_own_authority_until_it_expires() {
    let mut server = tls_server().await;
    let own = "sslmode=verify-full host=localhost sslrootcert=$/server.crt";
    authority(&server, "server", named("localhost"));
    server.stop().await.unwrap();
    server.resume().await.unwrap();
    let other = "sslmode=verify-ca sslrootcert=$/ca.crt";
    check(&server, &[(own, Encrypted), (other, Refused("set sslrootcert"))]).await;

    // As `openssl req -x509 -CA` makes it: issued by an authority, and marked as one.
    let issuer = authority(&server, "issuer", named("issuer"));
    let mut marked = named("localhost");
    marked.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().unwrap();
    save(&server, "server", &marked.signed_by(&key, &issuer).unwrap(), &key);
    restart(&mut server).await;
    let issued = "sslmode=verify-full host=localhost sslrootcert=$/issuer.crt";
    check(&server, &[(issued, Encrypted), (other, Refused("set sslrootcert"))]).await;

    let mut expired = named("localhost");
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    authority(&server, "server", expired);
    server.stop().await.unwrap();
    server.resume().await.unwrap();
    check(&server, &[(own, Refused("expired"))]).await;
}

/// The same certificate or revocation list as X.509 v1, as `openssl x509 -req` makes it before
/// OpenSSL 3.2.
fn as_version_1(label: &str, der: &[u8], issuer: &Issuer<'_, KeyPair>) -> String {
    let items = |der: &[u8]| {
        yasna::parse_der(der, |reader| reader.collect_sequence_of(|item| item.read_der())).unwrap()
    };
    let sequence = |items: &[Vec<u8>]| {
        yasna::construct_der(|writer| {
            writer.write_sequence(|writer| items.iter().for_each(|it| writer.next().write_der(it)));
        })
    };
    let [signed, algorithm, _] = items(der).try_into().unwrap();
    // Without the version before them, and the extensions after.
    let fields = items(&signed);
    let signed = sequence(&fields[1..fields.len() - 1]);
    let signature = issuer.key().sign(&signed).unwrap();
    let signature =
        yasna::construct_der(|it| it.write_bitvec_bytes(&signature, 8 * signature.len()));
    let der = sequence(&[signed, algorithm, signature]);
    pkcs8::der::pem::encode_string(label, pkcs8::LineEnding::LF, &der).unwrap()
}

/// Its serial number is 7.
fn issue_version_1(server: &ScratchPostgres, file: &str, name: &str, issuer: &Issuer<'_, KeyPair>) {
    let key = KeyPair::generate().unwrap();
    let mut params = named(name);
    params.serial_number = Some(7.into());
    let certificate = params.signed_by(&key, issuer).unwrap();
    save(server, file, &certificate, &key);
    let pem = as_version_1("CERTIFICATE", certificate.der(), issuer);
    fs::write(server.data_dir().join(file).with_extension("crt"), pem).unwrap();
}

async fn restart(server: &mut ScratchPostgres) {
    server.stop().await.unwrap();
    server.resume().await.unwrap();
}

/// Each case has the first release whose psql knows its parameters, which are as for [`check`].
async fn compare(server: &ScratchPostgres, cases: &[(i32, &str, Result<&str, &str>)]) {
    let major = psql::major(server).await;
    let login = format!("hostaddr=127.0.0.1 port={} user=postgres dbname=postgres", server.port());
    for (since, parameters, expected) in cases {
        let parameters = parameters.replace('$', server.data_dir().to_str().unwrap());
        psql::check(&format!("{login} {parameters}"), &[], *expected, major >= *since).await;
    }
}

const ENCRYPTED: Result<&str, &str> = Ok("postgres postgres TLSv1.3");

#[tokio::test]
async fn version_1_certificates_are_taken_and_refused_as_by_psql() {
    let mut server = tls_server().await;
    let dir = server.data_dir().to_owned();
    let ca = authority(&server, "ca", named("ca"));
    // It has the right name, and another key.
    authority(&server, "impostor", named("ca"));
    issue_version_1(&server, "server", "*.db.test", &ca);
    issue_version_1(&server, "client", "by_cert", &ca);
    restart(&mut server).await;
    let by_cert = Ok("by_cert postgres TLSv1.3");
    let cases = [
        (14, "sslmode=require", ENCRYPTED),
        (14, "sslmode=require ssl_max_protocol_version=TLSv1.2", Ok("postgres postgres TLSv1.2")),
        (
            14,
            "user=by_scram password=secret channel_binding=require",
            Ok("by_scram postgres TLSv1.3"),
        ),
        (14, "user=by_cert sslcert=$/client.crt sslkey=$/client.key", by_cert),
        (14, "sslmode=verify-ca sslrootcert=$/ca.crt", ENCRYPTED),
        (14, "sslmode=verify-ca sslrootcert=$/other_ca.crt", Err("set sslrootcert")),
        (14, "sslmode=verify-ca sslrootcert=$/impostor.crt", Err("set sslrootcert")),
        (14, "sslmode=verify-full sslrootcert=$/ca.crt host=One.DB.test", ENCRYPTED),
        (14, "sslmode=verify-full sslrootcert=$/ca.crt host=a.one.db.test", Err("common name")),
        (14, "sslmode=verify-full sslrootcert=$/ca.crt host=db.test", Err("common name")),
    ];
    compare(&server, &cases).await;

    // Through an intermediate, which must be an authority, and may certify only some names.
    let full = "sslmode=verify-full sslrootcert=$/ca.crt host=one.db.test";
    let only_others = NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName("other.test".into())],
        excluded_subtrees: Vec::new(),
    };
    for (is_ca, name_constraints, expected) in [
        (IsCa::Ca(BasicConstraints::Unconstrained), None, ENCRYPTED),
        (IsCa::Ca(BasicConstraints::Unconstrained), Some(only_others), Err("certificate")),
        (IsCa::ExplicitNoCa, None, Err("certificate")),
    ] {
        let mut params = named("middle.other.test");
        params.is_ca = is_ca;
        params.name_constraints = name_constraints;
        let key = KeyPair::generate().unwrap();
        let middle = params.signed_by(&key, &ca).unwrap().pem();
        issue_version_1(&server, "server", "one.db.test", &Issuer::new(params, key));
        let own = fs::read_to_string(dir.join("server.crt")).unwrap();
        fs::write(dir.join("server.crt"), own + &middle).unwrap();
        restart(&mut server).await;
        compare(&server, &[(14, full, expected)]).await;
    }

    // A subjectAltName outranks the common name.
    let mut params = named("other.test");
    params.distinguished_name.push(DnType::CommonName, "one.db.test");
    let key = KeyPair::generate().unwrap();
    save(&server, "server", &params.signed_by(&key, &ca).unwrap(), &key);
    restart(&mut server).await;
    compare(&server, &[(14, full, Err("subjectAltName"))]).await;
}

fn openssl(server: &ScratchPostgres, arguments: &str) {
    let mut openssl = std::process::Command::new("openssl");
    let output =
        openssl.args(arguments.split(' ')).current_dir(server.data_dir()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn what_asks_for_more_protection_gets_it() {
    let mut server = tls_server().await;
    let dir = server.data_dir().to_owned();
    let other_ca = authority(&server, "other_ca", named("other"));
    let ca = authority(&server, "ca", named("ca"));
    issue_version_1(&server, "server", "localhost", &ca);
    issue(&server, "client", "by_cert", &ca);
    fs::create_dir(dir.join("lists")).unwrap();
    for (file, serial, issuer, until) in [
        ("clean.crl", 8, &ca, 2999),
        ("lists/revoked.crl", 7, &ca, 2999),
        ("expired.crl", 8, &ca, 2002),
        ("other.crl", 8, &other_ca, 2999),
    ] {
        let revoked = RevokedCertParams {
            serial_number: serial.into(),
            revocation_time: rcgen::date_time_ymd(2001, 1, 1),
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: rcgen::date_time_ymd(2001, 1, 1),
            next_update: rcgen::date_time_ymd(until, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![revoked],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let list = list.signed_by(issuer).unwrap();
        fs::write(dir.join(file), list.pem().unwrap()).unwrap();
        let old = as_version_1("X509 CRL", list.der(), issuer);
        fs::write(dir.join(file).with_extension("v1"), old).unwrap();
    }
    openssl(&server, "rehash lists");
    openssl(&server, "pkcs8 -topk8 -in client.key -out aes.key -passout pass:word");
    openssl(&server, "pkcs8 -topk8 -in client.key -out des.key -passout pass:word -v2 des3");
    openssl(&server, "pkcs8 -topk8 -in client.key -out der.key -nocrypt -outform DER");
    restart(&mut server).await;

    let by_cert = Ok("by_cert postgres TLSv1.3");
    let login = |rest: &str| format!("sslmode=require user=by_cert sslcert=$/client.crt {rest}");
    let checked = |rest: &str| format!("sslmode=verify-ca sslrootcert=$/ca.crt {rest}");
    let direct = if psql::major(&server).await >= 17 { ENCRYPTED } else { Err("") };
    let cases = [
        (14, &*checked("sslcrl=$/clean.crl"), ENCRYPTED),
        (14, &checked("sslcrl=$/clean.v1"), ENCRYPTED),
        (14, &checked("sslcrl=$/lists/revoked.crl"), Err("Revoked")),
        (14, &checked("sslcrl=$/lists/revoked.v1"), Err("Revoked")),
        (14, &checked("sslcrldir=$/lists"), Err("Revoked")),
        (14, &checked("sslcrl=$/expired.crl"), Err("a current list")),
        (14, &checked("sslcrl=$/other.crl"), Err("a current list")),
        (14, &login("sslkey=$/aes.key sslpassword=word"), by_cert),
        (14, &login("sslkey=$/des.key sslpassword=word"), by_cert),
        (14, &login("sslkey=$/aes.key sslpassword=wrong"), Err("set sslpassword")),
        (15, &login("sslkey=$/der.key"), by_cert),
        (16, &login("sslkey=$/client.key sslcertmode=require"), by_cert),
        (16, &login("sslkey=$/client.key sslcertmode=disable"), Err("set sslcert")),
        (16, "sslcertmode=require", Err("would use no certificate")),
        (17, "sslmode=require sslnegotiation=direct", direct),
    ];
    compare(&server, &cases).await;

    execute(&server, "ALTER SYSTEM SET ssl_max_protocol_version = 'TLSv1.2'").await;
    execute(&server, "ALTER SYSTEM RESET ssl_ca_file").await;
    set_hba(&mut server, &["host all all all trust"]).await;
    let cases = [
        (14, "sslmode=require ssl_min_protocol_version=TLSv1.3", Err("ssl_min_protocol_version")),
        (16, &login("sslkey=$/client.key sslcertmode=require"), Err("would use no certificate")),
    ];
    compare(&server, &cases).await;
}
