//! Butane's variants and versions: which fields each has, and which Ignition spec it stands for.

use crate::api::clip;
use crate::config::fields::Fields;

/// The Ignition spec of each version of `fcos`, from 1.0.0 on.
const IGNITION_VERSIONS: [&str; 8] = [
    "3.0.0", "3.1.0", "3.2.0", "3.2.0", "3.3.0", "3.4.0", "3.5.0", "3.6.0",
];

/// The minor version of `fcos`. Each version of `openshift` builds on one of them.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Release(usize);

#[derive(Clone, Copy)]
pub struct Dialect {
    pub is_openshift: bool,
    pub release: Release,
}

impl Release {
    pub const FCOS_1_1: Self = Self(1);
    pub const FCOS_1_2: Self = Self(2);
    pub const FCOS_1_4: Self = Self(4);
    pub const FCOS_1_5: Self = Self(5);
    pub const FCOS_1_7: Self = Self(7);

    fn of_fcos(version: &str) -> Option<Self> {
        let minor = minor_version(version, "1.")?;

        (minor < IGNITION_VERSIONS.len()).then_some(Self(minor))
    }

    fn of_openshift(version: &str) -> Option<Self> {
        match minor_version(version, "4.")? {
            8..=13 => Some(Self(3)),
            14..=18 => Some(Self(5)),
            19..=22 => Some(Self(6)),
            _ => None,
        }
    }
}

impl Dialect {
    /// Reads `variant` and `version`.
    pub fn read(top: &mut Fields<'_>) -> Option<Self> {
        let variant = top.required("variant")?;
        let version = top.text("version").unwrap_or_default();

        let (release, known) = match variant {
            "fcos" => (Release::of_fcos(version), "1.0.0 to 1.7.0"),
            "openshift" => (Release::of_openshift(version), "4.8.0 to 4.22.0"),
            other => {
                let other = clip(other, 40);
                top.refuse(
                    "variant",
                    format!("{other:?} is not supported; use fcos or openshift"),
                );
                return None;
            }
        };

        if release.is_none() {
            let problem = match version {
                "" => "it is missing".to_owned(),
                _ => format!("{:?} is not supported", clip(version, 40)),
            };
            top.refuse("version", format!("{problem}; use one of {known}"));
        }

        Some(Self {
            is_openshift: variant == "openshift",
            release: release?,
        })
    }

    pub fn ignition_version(self) -> &'static str {
        IGNITION_VERSIONS[self.release.0]
    }

    /// Whether this version has a field that came with `since`. If not, Butane ignores it.
    pub fn allows(self, fields: &mut Fields<'_>, field: &'static str, since: Release) -> bool {
        if self.release >= since {
            return true;
        }

        let needed = if self.is_openshift && since <= Release::FCOS_1_5 {
            "version 4.14.0".to_owned()
        } else {
            format!("fcos 1.{}.0", since.0)
        };
        let problem = format!("this version has no such field, so it is ignored; use {needed}");
        fields.warn_if_given(&[field], &problem);

        false
    }
}

/// 5, for `1.5.0` with the major version `1.`.
fn minor_version(version: &str, major: &str) -> Option<usize> {
    version
        .strip_prefix(major)?
        .strip_suffix(".0")?
        .parse()
        .ok()
}
