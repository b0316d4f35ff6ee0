//! A root shell on the guest, and the questions that steps ask through it. The shell is a socket
//! unit of the guest's own, so it answers whatever state laminate and the kubelet are in.

use anyhow::{Context, Result, ensure};

use crate::{Run, Sandbox, network};

pub const NAME: &str = "guest";
/// It gives the addresses that `hack/vm/overlay` names.
pub const NUMBER: u8 = 2;

const SHELL_PORT: &str = "2222";
/// Enough for rpm-ostree to make a deployment under software emulation.
const SCRIPT_TIMEOUT: &str = "15m";

/// All that laminate writes to, or imports.
const LABELLED: &str = "/etc /var/home /var/usrlocal /var/opt /var/lib/laminate /usr/bin /usr/etc";
const DECOY: &str = "/var/lib/decoy";

pub struct Guest(pub Sandbox);

impl Guest {
    /// Returns the output of a bash script, every command of which must succeed.
    pub fn run(&self, script: &str) -> Result<String> {
        self.run_with(script, b"")
    }

    pub fn run_with(&self, script: &str, input: &[u8]) -> Result<String> {
        // Through a pipe, since SELinux lets no confined program write to the shell's socket.
        let piped = format!("set -o pipefail; (set -e; {script}\n) 2>&1 | cat");
        let mut request = format!("{piped}; echo \"status $?\"; exit\n").into_bytes();
        request.extend(input);

        let address = network::node_address(NUMBER);
        let mut client = self.0.command("timeout");
        client.args([SCRIPT_TIMEOUT, "busybox", "nc", &address, SHELL_PORT]);
        let answer = client.run_with(&request)?;

        let output = answer
            .strip_suffix("status 0")
            .with_context(|| format!("`{script}` said: {answer}"))?;
        Ok(output.trim_end().to_owned())
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        self.run_with(&format!("cat >{path}"), contents.as_ref())?;
        Ok(())
    }

    pub fn boot_id(&self) -> Result<String> {
        self.run("cat /proc/sys/kernel/random/boot_id")
    }

    /// The tool that laminate should choose.
    pub fn tool(&self) -> Result<String> {
        self.run(
            "for tool in rpm-ostree bootc ostree; do \
             if type -P $tool >/dev/null; then echo $tool; break; fi; done",
        )
    }

    pub fn expect_file(&self, path: &str, text: &str) -> Result<()> {
        let found = self.run(&format!("cat {path}"))?;
        ensure!(found == text, "{path} is {found:?}, and should be {text:?}");
        Ok(())
    }

    pub fn expect_absent(&self, path: &str) -> Result<()> {
        let script = format!("if [ -e {path} ]; then find {path} -ls; false; fi");
        self.run(&script)?;
        Ok(())
    }

    pub fn expect_arguments(&self, arguments: &[&str]) -> Result<()> {
        let line = self.run("cat /proc/cmdline")?;
        for argument in arguments {
            ensure!(
                line.split(' ').any(|word| word == *argument),
                "the kernel lacks {argument}: {line}"
            );
        }
        Ok(())
    }

    /// SELinux is enforcing, and every file has the label that the policy gives it.
    pub fn expect_right_labels(&self) -> Result<()> {
        self.expect_file("/sys/fs/selinux/enforce", "1")?;

        // restorecon is silent about much that goes wrong, so it must find one label that is
        // wrong on purpose.
        self.run(&format!("touch {DECOY}; chcon -t etc_t {DECOY}"))?;
        let wrong = self.run(&format!(
            "restorecon -n -R -v -i {LABELLED} {DECOY}; rm {DECOY}"
        ))?;

        ensure!(
            wrong.contains(DECOY),
            "restorecon missed a wrong label: {wrong}"
        );
        ensure!(
            wrong.lines().count() == 1,
            "some labels are wrong, besides that of {DECOY}:\n{wrong}"
        );
        Ok(())
    }
}
