//! Which releases of PostgreSQL are refused, because their logical decoding silently loses changes.
//!
//! `docs/postgresql.md` gives the evidence for each floor.

use watchd_proto::Malformed;

use crate::wire::{PostgresError, Replication, TOO_OLD};

/// For each major version that has refused releases, the first one that is not.
const FLOORS: [Release; 4] = [
    Release { major: 14, minor: 18 },
    Release { major: 15, minor: 15 },
    Release { major: 16, minor: 11 },
    Release { major: 17, minor: 7 },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    major: u32,
    minor: u32,
}

impl Release {
    /// Reads the value of `server_version_num`.
    pub fn from_number(number: &str) -> Result<Self, Malformed> {
        let number: u32 = number.parse().map_err(|_| Malformed("server_version_num"))?;
        Ok(Self { major: number / 10_000, minor: number % 10_000 })
    }

    pub fn has_failover_slots(self) -> bool {
        self.major >= 17
    }

    /// Why watchd does not read it, and the release to move to.
    pub fn refusal(self) -> Option<String> {
        if self.major < FLOORS[0].major {
            return Some(TOO_OLD.into());
        }
        let floor = FLOORS.into_iter().find(|floor| floor.major == self.major && self < *floor)?;
        Some(format!(
            "PostgreSQL {self} can silently lose changes in logical decoding, so no copy could be \
             trusted. Update it to {floor} or later, which takes a restart and no dump"
        ))
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// During a failover, this session may have reached another server than the one that was examined.
pub async fn check(replication: &mut Replication) -> Result<Release, PostgresError> {
    let number = replication.query_value("SHOW server_version_num").await?;
    let release = Release::from_number(&number)?;
    release.refusal().map_or(Ok(release), |why| Err(PostgresError::misconfigured(why)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(number: &str) -> Option<String> {
        Release::from_number(number).unwrap().refusal()
    }

    #[test]
    fn a_release_below_its_floor_is_told_where_to_move() {
        for (number, words) in [
            ("90624", "upgrade to 14.18"),
            ("130023", "upgrade to 14.18"),
            ("140000", "Update it to 14.18"),
            ("140017", "Update it to 14.18"),
            ("150014", "Update it to 15.15"),
            ("160010", "Update it to 16.11"),
            ("170004", "PostgreSQL 17.4 can silently lose"),
            ("170006", "Update it to 17.7"),
        ] {
            let told = refusal(number).expect(number);
            assert!(told.contains(words), "{told}");
        }
    }

    #[test]
    fn floors_and_all_that_is_later_are_accepted() {
        for number in ["140018", "150015", "160011", "170007", "170100", "180000", "190000"] {
            assert_eq!(refusal(number), None);
        }
    }
}
