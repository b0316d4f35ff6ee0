//! Decodes the `mode` of a file or directory, and catches octal that was typed as decimal.
//!
//! The API server keeps only the number, so a forgotten leading zero must be told from the value.

use super::version::Version;
use crate::config::fields::Fields;

const MAX_MODE: u32 = 0o7777;
/// Legal as decimal numbers, but far likelier meant as octal.
const SUSPECT: [u32; 5] = [400, 404, 440, 444, 500];

pub fn mode(fields: &mut Fields<'_>, field: &'static str, version: Version) -> Option<u32> {
    let mode = fields.number(field)?;

    if let Some(problem) = problem(mode, version) {
        fields.refuse(field, problem);
        return None;
    }

    if is_suspect(mode)
        && let Some(hint) = octal_hint(mode)
    {
        fields.warn(field, hint);
    } else if mode > 0o777 && version < Version::V3_6 {
        let problem = format!(
            "0{mode:o} has a setuid, setgid or sticky bit, which laminate applies but Ignition \
             itself drops; use Ignition's spec 3.6.0, or Butane's fcos 1.7.0"
        );
        fields.warn(field, problem);
    }

    Some(mode)
}

/// For a mode that is given outside any Ignition config.
pub fn mode_problem(mode: u32) -> Option<String> {
    problem(mode, Version::V3_6)
}

fn problem(mode: u32, version: Version) -> Option<String> {
    // Such as 644 and 755, which as decimal numbers set the sticky bit.
    let lacks_leading_zero = (512..=777).contains(&mode);
    if (lacks_leading_zero || mode > MAX_MODE)
        && let Some(hint) = octal_hint(mode)
    {
        return Some(hint);
    }

    if mode > MAX_MODE {
        return Some(format!(
            "{mode} is above the limit of 07777; write a mode such as 0644"
        ));
    }

    if mode > 0o777 && version < Version::V3_4 {
        let mut problem = format!(
            "0{mode:o} has a setuid, setgid or sticky bit, \
             which needs ignition.version 3.4.0 or later"
        );
        if let Some(hint) = octal_hint(mode) {
            problem += &format!(" ({hint})");
        }
        return Some(problem);
    }

    None
}

/// What to write instead, if the number's decimal digits make a mode when read as octal.
fn octal_hint(mode: u32) -> Option<String> {
    let meant = u32::from_str_radix(&mode.to_string(), 8).ok()?;
    if meant > MAX_MODE {
        return None;
    }

    Some(format!(
        "{mode} is read as a decimal number, which is {mode:04o} in octal; \
         write 0{mode}, or {meant} in JSON"
    ))
}

fn is_suspect(mode: u32) -> bool {
    let has_four_digits = mode >= 1000;

    SUSPECT.contains(&mode) || (has_four_digits && has_odd_permissions(mode))
}

/// Nobody means an owner who cannot read, or has fewer rights than the rest.
fn has_odd_permissions(mode: u32) -> bool {
    let owner = (mode >> 6) & 7;
    let group = (mode >> 3) & 7;
    let others = mode & 7;

    let owner_cannot_read = owner & 4 == 0;
    let owner_has_less = (group | others) & !owner != 0;
    let group_has_less = others & !group != 0;

    owner_cannot_read || owner_has_less || group_has_less
}
