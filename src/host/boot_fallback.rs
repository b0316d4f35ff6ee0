//! Counting a new image's boots, so that one which never reaches systemd gives way to the last.
//!
//! The count is armed before the reboot, and disarmed by the guard early in the next boot. From
//! there the guard's own deadline takes over.

use anyhow::Result;

use super::Host;
use super::root::{Meta, UNLABELLED};
use crate::api::node::BootFallback;
use crate::config::paths::UNIT_DIRECTORY;

pub const GREENBOOT_UNIT: &str = "greenboot-healthcheck.service";
pub const EMERGENCY_UNIT: &str = "laminate-guard-emergency.service";

const COUNT_BOOTS: &str = include_str!("../../templates/host/count-boots.cfg");
const EDIT_BOOT: &str = include_str!("../../templates/host/edit-boot.sh");
const GRUB_DIRECTORIES: [&str; 2] = ["/boot/grub2", "/boot/grub"];
/// GRUB rewrites an environment file in place, so it has a fixed size.
const ENVIRONMENT_BYTES: usize = 1024;
const SCRATCH: &str = "/run/laminate/boot-file";

impl Host {
    pub fn boot_fallback(&self) -> Result<BootFallback> {
        if self.has_greenboot() {
            return Ok(BootFallback::Greenboot);
        }

        let Some(directory) = self.grub_directory() else {
            return Ok(BootFallback::None);
        };
        let script_path = self.root.resolve(&format!("{directory}/grub.cfg"))?;
        let script = self.root.text(&script_path)?.unwrap_or_default();
        let mounts = self.root.text("/proc/1/mounts")?.unwrap_or_default();

        Ok(if !grub_can_write(&mounts) {
            BootFallback::None
        } else if script.contains("boot_counter") && self.has_program("grub2-editenv") {
            BootFallback::BootCounter
        } else if script.contains("custom.cfg") {
            BootFallback::CustomConfig
        } else {
            BootFallback::None
        })
    }

    /// Gives the next deployment two boots. greenboot keeps its own count, which is left alone.
    pub fn start_counting_boots(&self) -> Result<()> {
        match self.boot_fallback()? {
            BootFallback::Greenboot | BootFallback::None => return Ok(()),
            BootFallback::BootCounter => {
                self.edit_grub_environment(&["set", "boot_success=0", "boot_counter=2"])?
            }
            BootFallback::CustomConfig => {
                let environment = format!(
                    "{:#<ENVIRONMENT_BYTES$}",
                    "# GRUB Environment Block\nlaminate_tries=2\n"
                );
                self.edit_custom_config(|own| [own, COUNT_BOOTS.as_bytes()].concat())?;
                self.set_grub_file("laminate.env", environment.as_bytes())?;
            }
        }

        let unit = format!("{UNIT_DIRECTORY}/{EMERGENCY_UNIT}");
        let label = |path: &str, kind: &str| self.label(path, kind);
        self.root
            .link(&emergency_link(), &unit, Meta::root(0o777), &label)
    }

    pub fn stop_counting_boots(&self) -> Result<()> {
        if self.boot_fallback()? == BootFallback::BootCounter {
            self.edit_grub_environment(&["set", "boot_success=1"])?;
            self.edit_grub_environment(&["unset", "boot_counter"])?;
        }

        self.set_grub_file("laminate.env", b"")?;
        self.remove_own(&emergency_link())
    }

    /// Leaves `custom.cfg` with only its owner's text.
    pub fn remove_boot_count(&self) -> Result<()> {
        self.edit_custom_config(<[u8]>::to_vec)
    }

    fn has_greenboot(&self) -> bool {
        let links = ["multi-user.target.wants", "boot-complete.target.requires"];
        let is_enabled_in = |directory: &str| {
            links.iter().any(|link| {
                let path = format!("{directory}/{link}/{GREENBOOT_UNIT}");
                self.root.join(&path).is_symlink()
            })
        };

        is_enabled_in(UNIT_DIRECTORY) || is_enabled_in("/usr/lib/systemd/system")
    }

    fn grub_directory(&self) -> Option<&'static str> {
        GRUB_DIRECTORIES
            .into_iter()
            .find(|directory| self.root.join(&format!("{directory}/grub.cfg")).exists())
    }

    /// `edit` is given the file without laminate's block.
    fn edit_custom_config(&self, edit: impl Fn(&[u8]) -> Vec<u8>) -> Result<()> {
        let Some(directory) = self.grub_directory() else {
            return Ok(());
        };
        let path = format!("{directory}/custom.cfg");
        let whole = self.root.read(&path)?.unwrap_or_default();

        self.set_grub_file("custom.cfg", &edit(&without_block(&whole)))
    }

    /// No bytes mean no file.
    fn set_grub_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let Some(directory) = self.grub_directory() else {
            return Ok(());
        };
        let path = format!("{directory}/{name}");
        if self.root.read(&path)?.unwrap_or_default() == bytes {
            return Ok(());
        }

        let target = self.path_argument(&path);
        if bytes.is_empty() {
            return self.edit_boot(&["remove", &target]);
        }

        self.root
            .write(SCRATCH, bytes, Meta::root(0o600), UNLABELLED)?;
        self.edit_boot(&["install", &self.path_argument(SCRATCH), &target])
    }

    fn edit_grub_environment(&self, edit: &[&str]) -> Result<()> {
        let file = self.path_argument("/boot/grub2/grubenv");

        self.edit_boot(&[&["grub2-editenv", &file], edit].concat())
    }

    fn edit_boot(&self, args: &[&str]) -> Result<()> {
        let args = [&["--mount", "sh", "-c", EDIT_BOOT, "edit-boot"], args].concat();
        self.run("unshare", &args)?;
        Ok(())
    }
}

fn emergency_link() -> String {
    format!("{UNIT_DIRECTORY}/emergency.target.wants/{EMERGENCY_UNIT}")
}

/// GRUB only reads RAID, LVM, LUKS and Btrfs, so a count there would never advance.
fn grub_can_write(mounts: &str) -> bool {
    let mounts: Vec<Vec<&str>> = mounts
        .lines()
        .map(|line| line.split(' ').collect())
        .collect();
    let mounted_at = |point: &str| mounts.iter().rfind(|mount| mount.get(1) == Some(&point));

    let mount = mounted_at("/boot").or(mounted_at("/sysroot"));
    let Some([device, _, file_system, ..]) = mount.map(Vec::as_slice) else {
        return true;
    };

    let is_mapped = device.starts_with("/dev/md") || device.starts_with("/dev/mapper/");
    *file_system != "btrfs" && !is_mapped
}

/// `custom.cfg` without the part that laminate added.
fn without_block(whole: &[u8]) -> Vec<u8> {
    const BEGIN: &[u8] = b"\n# BEGIN laminate";
    const END: &[u8] = b"# END laminate\n";
    let find = |mark: &[u8]| whole.windows(mark.len()).position(|window| window == mark);

    match (find(BEGIN), find(END)) {
        (Some(begin), Some(end)) if begin < end => {
            [&whole[..begin], &whole[end + END.len()..]].concat()
        }
        _ => whole.to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRUB: &str = "/boot/grub2/grub.cfg";
    const SOURCES_CUSTOM: &str = "if [ -f $prefix/custom.cfg ]; then source $prefix/custom.cfg; fi";

    #[test]
    fn a_host_has_the_fallback_that_its_bootloader_allows() {
        let counts = [(GRUB, "set boot_counter"), ("/usr/bin/grub2-editenv", "")];
        let mirrored = [
            (GRUB, SOURCES_CUSTOM),
            ("/proc/1/mounts", "/dev/md127 /boot ext4 ro 0 0"),
        ];

        for (files, expected) in [
            (&[(GRUB, SOURCES_CUSTOM)][..], BootFallback::CustomConfig),
            (&counts, BootFallback::BootCounter),
            (&mirrored, BootFallback::None),
            (&[(GRUB, "blscfg")], BootFallback::None),
            (&[], BootFallback::None),
        ] {
            let (_directory, host) = Host::temporary(files);
            assert_eq!(host.boot_fallback().unwrap(), expected, "{files:?}");
        }
    }

    #[test]
    fn greenboots_count_is_left_to_it() {
        let (_directory, host) =
            Host::temporary(&[(GRUB, "set boot_counter"), ("/usr/bin/grub2-editenv", "")]);
        let enabled = format!("{UNIT_DIRECTORY}/multi-user.target.wants/{GREENBOOT_UNIT}");
        host.root
            .link(&enabled, "/usr/lib", Meta::root(0o777), UNLABELLED)
            .unwrap();

        assert_eq!(host.boot_fallback().unwrap(), BootFallback::Greenboot);
        host.start_counting_boots().unwrap();
        assert!(host.root.find(&emergency_link()).unwrap().is_none());
    }

    #[test]
    fn the_owners_text_comes_back_byte_for_byte() {
        let whole = [
            &b"set timeout=5 # \xff\n"[..],
            COUNT_BOOTS.as_bytes(),
            b"echo later\n",
        ]
        .concat();

        assert_eq!(without_block(&whole), b"set timeout=5 # \xff\necho later\n");
        assert_eq!(without_block(COUNT_BOOTS.as_bytes()), b"");
    }
}
