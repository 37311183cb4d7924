//! Edits `roles.tsv` and some of the settings, preserving the rest of both files.

use toml_edit::{Array, DocumentMut};

use super::paths::real_path;
use super::{Checkout, Error, Project, Settings, roles};
use crate::handoff::RoleName;
use crate::sys::files::replace;
use crate::sys::text::without_bom;

/// The new texts of `roles.tsv` and the settings, which can be checked before they are written.
pub struct SetupEdit<'a> {
    checkout: &'a Checkout,
    pub roles_text: String,
    pub settings_text: Option<String>,
}

impl<'a> SetupEdit<'a> {
    pub fn read(checkout: &'a Checkout) -> Result<Self, Error> {
        let roles_text = checkout.read_setup_file(&checkout.roles_file())?.unwrap_or_default();
        Ok(Self { checkout, roles_text, settings_text: checkout.read_setup_file(&checkout.settings_file())? })
    }

    pub fn add_role_row(&mut self, row: &str) {
        let line_break = if self.roles_text.ends_with('\n') { "" } else { "\n" };
        self.roles_text.extend([line_break, row]);
    }

    pub fn remove_role_row(&mut self, role: &RoleName) {
        self.replace_role_row(role, "");
    }

    pub fn replace_role_row(&mut self, role: &RoleName, new: &str) {
        let is_its_row = |row: &str| without_bom(row).split('\t').next().map(str::trim) == Some(role.as_str());
        self.roles_text =
            self.roles_text.split_inclusive('\n').map(|row| if is_its_row(row) { new } else { row }).collect();
    }

    /// Sets a pool's members. An empty list removes the pool.
    pub fn set_pool(&mut self, pool: &RoleName, members: &[RoleName]) -> Result<(), Error> {
        let mut document = self.settings_document()?;
        if let Some(pools) = document.entry("pools").or_insert(toml_edit::table()).as_table_like_mut() {
            let entry = pools.entry(pool.as_str()).or_insert(toml_edit::value(Array::new()));
            if let Some(list) = entry.as_array_mut() {
                set_members(list, members);
            }
            if members.is_empty() {
                pools.remove(pool.as_str());
            }
        }
        self.settings_text = Some(document.to_string());
        Ok(())
    }

    /// Has `land` run the shell command `check`. The table `[land]` is added if there is none.
    pub fn set_check(&mut self, check: &str) -> Result<(), Error> {
        let mut document = self.settings_document()?;
        if let Some(land) = document.entry("land").or_insert(toml_edit::table()).as_table_like_mut() {
            land.entry("branch").or_insert(toml_edit::value("swarm"));
            land.insert("check", toml_edit::value(Array::from_iter(["sh", "-c", check])));
        }
        self.settings_text = Some(document.to_string());
        Ok(())
    }

    pub fn remove_land(&mut self) -> Result<(), Error> {
        let mut document = self.settings_document()?;
        document.remove("land");
        self.settings_text = Some(document.to_string());
        Ok(())
    }

    /// Validates the settings first, so that the caller can assume that each table is a TOML table.
    fn settings_document(&self) -> Result<DocumentMut, Error> {
        Settings::parse(self.checkout, self.settings_text.as_deref(), None)?;
        let parsed = self.settings_text.as_deref().unwrap_or_default().parse();
        parsed.map_err(|cause: toml_edit::TomlError| Error::Unreadable {
            file: self.checkout.settings_file(),
            cause: std::io::Error::other(cause),
        })
    }

    /// Checks that the edited `roles.tsv` and settings are valid together, and returns the project that they describe.
    pub fn check(&self) -> Result<Project, Error> {
        self.check_settings_against(&self.roles_text)
    }

    fn check_settings_against(&self, roles_text: &str) -> Result<Project, Error> {
        let roles = roles::parse(roles_text).map_err(|bad| Error::BadLine(self.checkout.roles_file(), bad))?;
        let settings = Settings::parse(self.checkout, self.settings_text.as_deref(), Some(&roles))?;
        Ok(Project::new(self.checkout.clone(), roles, settings))
    }

    /// Writes `roles.tsv` and the settings, in an order that keeps the project valid between the two writes.
    pub fn write(&self) -> Result<(), Error> {
        self.checkout.recreate_setup_files()?;
        let before = Self::read(self.checkout)?;
        let mut files = [
            (self.checkout.roles_file(), Some(&before.roles_text), Some(&self.roles_text)),
            (self.checkout.settings_file(), before.settings_text.as_ref(), self.settings_text.as_ref()),
        ];
        if self.check_settings_against(&before.roles_text).is_ok() {
            files.reverse();
        }
        for (file, old, new) in files {
            if new != old
                && let Some(text) = new
            {
                replace(&real_path(&file), text.as_bytes()).map_err(Error::writing(&file))?;
            }
        }
        Ok(())
    }
}

/// Updates the TOML `list` to hold `members`. Members that stay keep their order and their comments.
fn set_members(list: &mut Array, members: &[RoleName]) {
    list.retain(|listed| members.iter().any(|member| listed.as_str() == Some(member.as_str())));
    for member in members {
        if !list.iter().any(|listed| listed.as_str() == Some(member.as_str())) {
            list.push(member.as_str());
        }
    }
    if !list.to_string().contains('\n') {
        list.fmt();
    }
}
