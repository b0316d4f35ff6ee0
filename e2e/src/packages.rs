//! Package databases for images, written by the real `rpm` and `dpkg`.
//!
//! The packages are built here and hold no programs. The tests and the benchmark put the result on
//! a base as a [`Layer`].

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{Layer, Run, Sandbox, tools};

pub struct Rpm {
    pub name: String,
    /// `[epoch:]version-release`
    pub version: String,
    /// How many paths it owns.
    pub files: usize,
    pub description: String,
}

pub struct RpmDatabase(TempDir);

pub struct DpkgDatabase(TempDir);

impl Rpm {
    pub fn new(name: &str, version: &str) -> Self {
        Self {
            name: name.to_owned(),
            version: version.to_owned(),
            files: 1,
            description: "A package of the lab.".to_owned(),
        }
    }

    /// Its part of a spec file. The files are ghosts, which need not exist.
    fn section(&self) -> Result<String> {
        let name = &self.name;
        let (version, release) = self.version.split_once('-').context("it has no release")?;

        let mut text = format!("%package -n {name}\nSummary: {name}\nRelease: {release}\n");
        text += &match version.split_once(':') {
            Some((epoch, version)) => format!("Epoch: {epoch}\nVersion: {version}\n"),
            None => format!("Version: {version}\n"),
        };

        text += &format!("%description -n {name}\n{}\n", self.description);
        text += &format!("%files -n {name}\n");
        for number in 0..self.files {
            text += &format!("%ghost /usr/share/{name}/{}/file-{number}\n", number / 20);
        }
        Ok(text)
    }
}

impl RpmDatabase {
    pub fn of(sandbox: &Sandbox, packages: &[Rpm]) -> Result<Self> {
        let database = Self(tempfile::tempdir_in(sandbox.dir())?);
        let top = database.0.path();

        let mut spec = "Name: lab\nVersion: 1\nRelease: 1\nSummary: lab\nLicense: Apache-2.0\n\
                        BuildArch: noarch\n%description\nlab\n"
            .to_owned();
        for package in packages {
            spec += &package.section()?;
        }
        fs::write(top.join("lab.spec"), spec)?;

        tools::command("rpmbuild")
            .args(["-bb", "--nodeps", "--quiet", "lab.spec"])
            .args(["--define", &format!("_topdir {}", top.display())])
            .arg("--dbpath")
            .arg(top.join("database"))
            .current_dir(top)
            .run()?;

        let mut install = database.rpm();
        install.args(["--install", "--justdb", "--nodeps"]);
        for file in fs::read_dir(top.join("RPMS/noarch"))? {
            install.arg(file?.path());
        }
        install.run()?;

        Ok(database)
    }

    /// `rpm`, on this database.
    pub fn rpm(&self) -> Command {
        let mut command = tools::command("rpm");
        command.arg("--dbpath").arg(self.0.path().join("database"));

        command
    }

    /// Where CoreOS has it.
    pub fn layer(&self) -> Result<Layer> {
        let layer = Layer::default().copy(&self.0.path().join("database"), "/usr/share/rpm")?;

        Ok(layer.link("/usr/lib/sysimage/rpm", "../../share/rpm"))
    }
}

impl DpkgDatabase {
    /// Of names and versions. Each package has a file of settings, which outlasts its removal.
    pub fn of(sandbox: &Sandbox, packages: &[(&str, &str)]) -> Result<Self> {
        let database = Self(tempfile::tempdir_in(sandbox.dir())?);
        let top = database.0.path();
        fs::create_dir_all(top.join("root/var/lib/dpkg"))?;

        let mut install = database.dpkg();
        install.arg("--install");
        for (name, version) in packages {
            build_deb(&top.join(name), name, version)?;
            install.arg(top.join(format!("{name}.deb")));
        }
        install.run()?;

        Ok(database)
    }

    /// `dpkg`, on a root of its own.
    pub fn dpkg(&self) -> Command {
        let top = self.0.path();

        let mut command = tools::command("dpkg");
        command.arg("--force-bad-path");
        command.arg("--root").arg(top.join("root"));
        command.arg("--log").arg(top.join("log"));
        command
    }

    pub fn dpkg_query(&self) -> Command {
        let mut command = tools::command("dpkg-query");
        command.arg("--root").arg(self.0.path().join("root"));

        command
    }

    pub fn layer(&self) -> Result<Layer> {
        Layer::default().copy(&self.0.path().join("root/var/lib/dpkg"), "/var/lib/dpkg")
    }
}

/// Leaves the package beside `tree`.
fn build_deb(tree: &Path, name: &str, version: &str) -> Result<()> {
    let control = format!(
        "Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: laminate\n\
         Description: A package\n of the lab.\n"
    );

    Layer::default()
        .file("/DEBIAN/control", 0o644, control)
        .file("/DEBIAN/conffiles", 0o644, format!("/etc/{name}\n"))
        .file(&format!("/etc/{name}"), 0o644, "settings\n")
        .write(tree)?;

    tools::command("dpkg-deb").arg("--build").arg(tree).run()?;
    Ok(())
}
