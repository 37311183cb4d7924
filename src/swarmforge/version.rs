//! Which SwarmForge a project has, going by its scripts.

use std::{fmt, fs, io};

use super::helpers;
use crate::project::Checkout;
use crate::store::if_present;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Its `done` goes on to claim the next task.
    July,
    /// Its `done` only says whether mail is waiting.
    Later,
    Board,
}

impl Version {
    pub fn of(checkout: &Checkout) -> io::Result<Option<Self>> {
        if checkout.has_board() {
            return Ok(Some(Self::Board));
        }
        let Some(entries) = if_present(fs::read_dir(checkout.scripts_dir()))? else { return Ok(None) };
        for entry in entries {
            let file = entry?.path();
            if file.is_file()
                && helpers::text_of(&file)?
                    .is_some_and(|text| !helpers::is_ours(&text) && text.contains("MAIL_WAITING"))
            {
                return Ok(Some(Self::Later));
            }
        }
        Ok(Some(Self::July))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::July => "the July 2026 version, with no task board",
            Self::Later => "a version after July 2026, with no task board",
            Self::Board => "a version with a task board",
        })
    }
}
