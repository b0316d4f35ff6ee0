//! GRUB's boot counting, by which an image that never reaches systemd falls back to the one before.

use anyhow::Result;

use super::Host;

const ENVIRONMENT: &str = "/boot/grub2/grubenv";

impl Host {
    /// Gives the next deployment two boots. Does nothing where GRUB does not count.
    pub fn start_counting_boots(&self) -> Result<()> {
        self.edit_grub(&[&["set", "boot_success=0", "boot_counter=2"]])
    }

    pub fn stop_counting_boots(&self) -> Result<()> {
        self.edit_grub(&[&["set", "boot_success=1"], &["unset", "boot_counter"]])
    }

    fn edit_grub(&self, edits: &[&[&str]]) -> Result<()> {
        let counts = self.root.text("/boot/grub2/grub.cfg")?.is_some_and(|script| script.contains("boot_counter"));
        if !counts || !self.has_program("grub2-editenv") {
            return Ok(());
        }
        // CoreOS keeps /boot read-only; it is made writable for this one program alone.
        let script = r#"mount -o remount,rw /boot 2>/dev/null; exec grub2-editenv "$@""#;
        let environment = self.seen(ENVIRONMENT).display().to_string();
        for edit in edits {
            self.run("unshare", &[&["--mount", "sh", "-c", script, "sh", &environment], *edit].concat())?;
        }
        Ok(())
    }
}
