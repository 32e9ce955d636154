//! The parts of X.509 that libpq takes and webpki does not: version 1, and a host's name as the
//! common name.
//!
//! Version 1 has the fields of the current versions, but for the version's number and the extensions.
//! So such a certificate or revocation list is rewritten with those added, and webpki checks that. Only
//! the issuer's signature is checked on the original bytes: see [`Rewritten`].

use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};

/// A tag, a length and the content.
type Der = Vec<u8>;

const INTEGER_TAG: u8 = 0x02;
const VERSION_TAG: u8 = 0xa0;
const EXTENSIONS_TAG: u8 = 0xa3;
pub const DNS_NAME_TAG: u8 = 0x82;
pub const IP_ADDRESS_TAG: u8 = 0x87;

const CERTIFICATE_VERSION_3: &[u8] = &[VERSION_TAG, 3, INTEGER_TAG, 1, 2];
const LIST_VERSION_2: &[u8] = &[INTEGER_TAG, 1, 1];
/// One extension, which gives the list the number zero.
const LIST_EXTENSIONS: &[u8] =
    &[0xa0, 14, 0x30, 12, 0x30, 10, 6, 3, 0x55, 29, 20, 4, 3, INTEGER_TAG, 1, 0];

/// The identifiers 2.5.4.3, 2.5.29.17, 2.5.29.19 and 2.5.29.30.
const COMMON_NAME: &[u8] = &[6, 3, 0x55, 4, 3];
const ALT_NAMES: &[u8] = &[6, 3, 0x55, 29, 17];
const BASIC_CONSTRAINTS: &[u8] = &[6, 3, 0x55, 29, 19];
const NAME_CONSTRAINTS: &[u8] = &[6, 3, 0x55, 29, 30];

/// Places among a certificate's fields, with the version as the first.
const SUBJECT: usize = 5;
const PUBLIC_KEY: usize = 6;
/// The place among a revocation list's fields, with the version as the first.
const ISSUED_AT: usize = 3;

fn content(der: &[u8]) -> Option<Vec<u8>> {
    Some(yasna::parse_der(der, |reader| reader.read_tagged_der()).ok()?.value().to_vec())
}

fn sequence(items: &[impl AsRef<[u8]>]) -> Der {
    yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            items.iter().for_each(|item| writer.next().write_der(item.as_ref()));
        });
    })
}

/// The items in the content of `der`, whatever its tag.
fn children(der: &[u8]) -> Option<Vec<Der>> {
    let items = sequence(&[content(der)?]);
    yasna::parse_der(&items, |reader| reader.collect_sequence_of(|item| item.read_der())).ok()
}

/// What a certificate and a revocation list have in common.
struct Signed {
    /// As the issuer signed it.
    original: Der,
    /// Its fields in the current version.
    fields: Vec<Der>,
    algorithm: Der,
    signature: Der,
}

impl Signed {
    fn parse(der: &[u8]) -> Option<Self> {
        let [original, algorithm, signature] = children(der)?.try_into().ok()?;
        Some(Self { fields: children(&original)?, original, algorithm, signature })
    }

    fn with(&self, fields: &[Der]) -> Der {
        sequence(&[&sequence(fields), &self.algorithm, &self.signature])
    }

    fn rewritten(&self, fields: &[Der]) -> Rewritten {
        Rewritten { now: sequence(fields), original: self.original.clone() }
    }
}

pub struct Certificate(Signed);

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let mut signed = Signed::parse(der)?;
        if signed.fields.first()?[0] != VERSION_TAG {
            signed.fields.insert(0, CERTIFICATE_VERSION_3.into());
        }
        (signed.fields.len() > PUBLIC_KEY).then_some(Self(signed))
    }

    /// `openssl req -x509` marks what it makes as an authority. libpq takes that in a server's
    /// certificate and webpki does not, so the mark is left out.
    pub fn as_version_3(&self) -> (CertificateDer<'static>, Rewritten) {
        let mut fields = self.0.fields.clone();
        if let Some(mut extensions) = self.extensions() {
            extensions.retain(|it| value_of(BASIC_CONSTRAINTS, [it.clone()]).is_none());
            fields.retain(|field| field[0] != EXTENSIONS_TAG);
            if !extensions.is_empty() {
                let mut field = sequence(&[sequence(&extensions)]);
                field[0] = EXTENSIONS_TAG;
                fields.push(field);
            }
        }
        (self.0.with(&fields).into(), self.0.rewritten(&fields))
    }

    /// Good only for its public key, which webpki then reads whatever extensions the original has.
    pub fn without_extensions(&self) -> CertificateDer<'static> {
        self.0.with(&self.0.fields[..=PUBLIC_KEY]).into()
    }

    pub fn public_key(&self) -> &[u8] {
        &self.0.fields[PUBLIC_KEY]
    }

    /// The subject's first.
    pub fn common_name(&self) -> Option<Vec<u8>> {
        let sets = children(&self.0.fields[SUBJECT])?;
        let attributes = sets.iter().filter_map(|set| children(set)).flatten();
        content(&value_of(COMMON_NAME, attributes)?)
    }

    /// Each subjectAltName's tag and content. `None` if they cannot be read.
    pub fn alt_names(&self) -> Option<Vec<(u8, Vec<u8>)>> {
        let Some(value) = value_of(ALT_NAMES, self.extensions()?) else { return Some(Vec::new()) };
        children(&content(&value)?)?.iter().map(|name| Some((name[0], content(name)?))).collect()
    }

    /// Whether it is sure that this authority may certify any name.
    pub fn is_unconstrained(&self) -> bool {
        self.extensions().is_some_and(|all| value_of(NAME_CONSTRAINTS, all).is_none())
    }

    fn extensions(&self) -> Option<Vec<Der>> {
        match self.0.fields.iter().find(|field| field[0] == EXTENSIONS_TAG) {
            Some(field) => children(&content(field)?),
            None => Some(Vec::new()),
        }
    }
}

/// Each of `entries` begins with an identifier and ends with a value.
fn value_of(identifier: &[u8], entries: impl IntoIterator<Item = Der>) -> Option<Der> {
    let mut entries = entries.into_iter().filter_map(|entry| children(&entry));
    entries.find(|parts| parts.first().is_some_and(|first| first == identifier))?.pop()
}

pub struct RevocationList(Signed);

impl RevocationList {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let mut signed = Signed::parse(der)?;
        if signed.fields.first()?[0] != INTEGER_TAG {
            signed.fields.insert(0, LIST_VERSION_2.into());
        }
        if signed.fields.last()?[0] != LIST_EXTENSIONS[0] {
            signed.fields.push(LIST_EXTENSIONS.into());
        }
        (signed.fields.len() > ISSUED_AT).then_some(Self(signed))
    }

    pub fn as_version_2(&self) -> (Der, Rewritten) {
        (self.0.with(&self.0.fields), self.0.rewritten(&self.0.fields))
    }

    /// Sorts as the time does.
    pub fn issued_at(&self) -> &[u8] {
        &self.0.fields[ISSUED_AT]
    }
}

/// The signed part of a certificate or list, as webpki sees it and as its issuer signed it.
#[derive(Clone, Debug)]
pub struct Rewritten {
    now: Der,
    original: Der,
}

/// An algorithm that checks a signature on the original of whatever was rewritten.
#[derive(Debug)]
pub struct OnOriginals<'a> {
    pub algorithm: &'static dyn SignatureVerificationAlgorithm,
    pub rewritten: &'a [Rewritten],
}

impl SignatureVerificationAlgorithm for OnOriginals<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let rewritten = self.rewritten.iter().find(|rewritten| rewritten.now == message);
        let signed = rewritten.map_or(message, |rewritten| &rewritten.original);
        self.algorithm.verify_signature(public_key, signed, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
