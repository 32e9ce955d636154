//! Answers the server's challenges: none (trust, peer, cert), password, md5 or SCRAM.

use bytes::{Buf, Bytes};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::frontend;
use watchd_proto::Malformed;

use super::binding::BindingMode;
use super::error::{METHOD_UNSUPPORTED, NOT_BOUND, PASSWORD_MISSING};
use super::messages::{MessageReader, MessageWriter, unexpected};
use super::{ConnectionConfig, PostgresError};

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

const BAD_CHALLENGE: Malformed = Malformed("authentication request from PostgreSQL");

pub(super) async fn authenticate(
    reader: &mut MessageReader,
    writer: &mut MessageWriter,
    config: &ConnectionConfig,
    end_point: Option<Vec<u8>>,
) -> Result<(), PostgresError> {
    let password = config.password.as_deref().map(str::as_bytes);
    let password = password.ok_or_else(|| PostgresError::misconfigured(PASSWORD_MISSING));
    let offers = |names: &[u8], wanted: &str| {
        names.split(|byte| *byte == 0).any(|name| name == wanted.as_bytes())
    };
    let end_point = end_point.filter(|_| config.channel_binding != BindingMode::Disable);
    match challenge(reader).await? {
        (SASL, names)
            if offers(&names, SCRAM_SHA_256_PLUS)
                && let Some(hash) = &end_point =>
        {
            let binding = ChannelBinding::tls_server_end_point(hash.clone());
            scram(reader, writer, password?, SCRAM_SHA_256_PLUS, binding).await?;
        }
        // Before anything that depends on the password is sent.
        _ if config.channel_binding == BindingMode::Require => {
            return Err(PostgresError::misconfigured(NOT_BOUND));
        }
        (OK, _) => return Ok(()),
        (CLEARTEXT, _) => {
            let password = password?;
            writer.send(|out| frontend::password_message(password, out)).await?;
        }
        (MD5, salt) => {
            let salt = salt[..].try_into().map_err(|_| BAD_CHALLENGE)?;
            let hash = md5_hash(config.user.as_bytes(), password?, salt);
            writer.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
        }
        (SASL, names) if offers(&names, SCRAM_SHA_256) => {
            // Saying that we could have bound lets the server notice an offer that was stripped.
            let binding =
                end_point.map_or(ChannelBinding::unsupported(), |_| ChannelBinding::unrequested());
            scram(reader, writer, password?, SCRAM_SHA_256, binding).await?;
        }
        _ => return Err(PostgresError::misconfigured(METHOD_UNSUPPORTED)),
    }
    expect(reader, OK).await.map(drop)
}

async fn scram(
    reader: &mut MessageReader,
    writer: &mut MessageWriter,
    password: &[u8],
    mechanism: &str,
    binding: ChannelBinding,
) -> Result<(), PostgresError> {
    let mut scram = ScramSha256::new(password, binding);
    writer.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
    scram.update(&expect(reader, SASL_CONTINUE).await?)?;
    writer.send(|out| frontend::sasl_response(scram.message(), out)).await?;
    Ok(scram.finish(&expect(reader, SASL_FINAL).await?)?)
}

async fn challenge(reader: &mut MessageReader) -> Result<(u32, Bytes), PostgresError> {
    let mut message = reader.receive().await?;
    if message.tag != b'R' {
        return Err(unexpected(message.tag));
    }
    let kind = message.body.try_get_u32().map_err(|_| BAD_CHALLENGE)?;
    Ok((kind, message.body))
}

async fn expect(reader: &mut MessageReader, wanted: u32) -> Result<Bytes, PostgresError> {
    match challenge(reader).await? {
        (kind, data) if kind == wanted => Ok(data),
        _ => Err(BAD_CHALLENGE.into()),
    }
}
