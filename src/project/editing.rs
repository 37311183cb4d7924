//! Changing `roles.tsv` and the pools in the settings. All else in those files stays as it was written.

use std::path::PathBuf;

use toml_edit::{Array, DocumentMut, Item, Table};

use super::paths::real_path;
use super::{Checkout, Error, Settings, roles};
use crate::handoff::RoleName;
use crate::sys::files::replace;

const POOLS: &str = "pools";

/// The texts of the two files, as they are going to be.
pub struct Setup<'a> {
    checkout: &'a Checkout,
    table: String,
    settings: Option<String>,
}

impl<'a> Setup<'a> {
    pub fn read(checkout: &'a Checkout) -> Result<Self, Error> {
        let table = checkout.read_setup(&checkout.roles_file())?.unwrap_or_default();
        Ok(Self { checkout, table, settings: checkout.read_setup(&checkout.settings_file())? })
    }

    pub fn set_table(&mut self, table: &str) {
        table.clone_into(&mut self.table);
    }

    pub fn add_row(&mut self, row: &str) {
        let line_break = if self.table.ends_with('\n') { "" } else { "\n" };
        self.table.extend([line_break, row]);
    }

    pub fn remove_row(&mut self, role: &RoleName) {
        self.table = roles::without(&self.table, role);
    }

    pub fn has_settings(&self) -> bool {
        self.settings.is_some()
    }

    pub fn set_settings(&mut self, text: String) {
        self.settings = Some(text);
    }

    /// A pool that is given no members is taken out.
    pub fn set_pool(&mut self, pool: &RoleName, members: &[RoleName]) -> Result<(), Error> {
        // After this, the text is known to be TOML whose `pools` is a table.
        Settings::from_text(self.checkout, self.settings.as_deref(), None)?;
        let unreadable =
            |cause| Error::Unreadable { file: self.checkout.settings_file(), cause: std::io::Error::other(cause) };
        let mut document: DocumentMut = self.settings.as_deref().unwrap_or_default().parse().map_err(unreadable)?;
        if let Some(pools) = document.entry(POOLS).or_insert(Item::Table(Table::new())).as_table_like_mut() {
            let entry = pools.entry(pool.as_str()).or_insert(toml_edit::value(Array::new()));
            entry.as_array_mut().into_iter().for_each(|list| set_members(list, members));
            if members.is_empty() {
                pools.remove(pool.as_str());
            }
        }
        self.settings = Some(document.to_string());
        Ok(())
    }

    /// Fails if the project would not load with these texts.
    pub fn check(&self) -> Result<(), Error> {
        self.check_settings_against(&self.table)
    }

    fn check_settings_against(&self, table: &str) -> Result<(), Error> {
        let roles = roles::parse(table).map_err(|bad| bad.in_file(self.checkout.roles_file()))?;
        let names: Vec<RoleName> = roles.into_iter().map(|role| role.name).collect();
        Settings::from_text(self.checkout, self.settings.as_deref(), Some(&names)).map(drop)
    }

    /// Writes the files in an order that leaves a project which loads at every moment.
    pub fn write(&self) -> Result<(), Error> {
        self.checkout.put_back_setup()?;
        let before = Self::read(self.checkout)?;
        let mut files: [(PathBuf, Option<&String>, Option<&String>); 2] = [
            (self.checkout.roles_file(), Some(&before.table), Some(&self.table)),
            (self.checkout.settings_file(), before.settings.as_ref(), self.settings.as_ref()),
        ];
        if self.check_settings_against(&before.table).is_ok() {
            files.reverse();
        }
        for (file, old, new) in files {
            if let Some(text) = new.filter(|_| new != old) {
                replace(&real_path(&file), text.as_bytes()).map_err(Error::writing(&file))?;
            }
        }
        Ok(())
    }
}

/// The members that stay keep their places, and the comments beside them.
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
