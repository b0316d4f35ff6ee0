//! `make e2e-vm`: the real daemon on a booted ostree system in qemu, with real systemd and real reboots.

use std::fs;
use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::lab::keep;
use crate::node::sysroot::Sysroot;
use crate::{Lab, Options, Process, Registry, Run, Sandbox, kubelet, machine_config, require, tools, wait_within};

/// Software emulation is some twenty times slower than a machine.
const PATIENCE: Duration = Duration::from_secs(2400);
const UNITS: &str = "hack/vm/overlay/etc/systemd/system";

pub enum Guest {
    /// What `hack/vm/root.sh` made, and a directory whose `usr` is laid over it.
    Assembled { directory: PathBuf, tools: Option<PathBuf> },
    /// A Fedora CoreOS disk, and the image to build on.
    CoreOs { disk: PathBuf, base: String },
}

struct Vm {
    qemu: Process,
    shell: u16,
}

impl Vm {
    /// Runs a script in the guest, which is given `input` after it.
    fn run_with(&self, script: &str, input: &[u8]) -> Result<String> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.shell))?;
        stream.set_read_timeout(Some(Duration::from_secs(if script.starts_with("cat /proc") { 5 } else { 120 })))?;
        stream
            .write_all(format!("{{ {script}; }} && echo DONE; exit\n").as_bytes())
            .and_then(|()| stream.write_all(input))?;
        stream.shutdown(Shutdown::Write)?;
        let output = std::io::read_to_string(stream)?;
        Ok(output.strip_suffix("DONE\n").with_context(|| format!("`{script}` said: {output}"))?.trim_end().to_owned())
    }

    fn run(&self, script: &str) -> Result<String> {
        self.run_with(script, b"")
    }

    fn boot_id(&self) -> Result<String> {
        self.run("cat /proc/sys/kernel/random/boot_id")
    }

    fn cut_power(&self) -> Result<String> {
        self.qemu.restart()?;
        wait_within(PATIENCE, "the guest to boot", || self.boot_id())
    }
}

/// Returns qemu's arguments for the disks, having pushed the base as `base`.
fn prepare(guest: &Guest, registry: &Registry, base: &str) -> Result<Vec<String>> {
    let (sandbox, disk) = (&registry.sandbox, registry.sandbox.dir().join("disk"));
    let drive =
        |file: &Path, format: &str| ["-drive".to_owned(), format!("if=virtio,format={format},file={}", file.display())];
    match guest {
        Guest::CoreOs { disk: original, base: theirs } => {
            registry.crane(&["copy", theirs, base]).run()?;
            tools::command("qemu-img")
                .args(["create", "-f", "qcow2", "-F", "qcow2", "-b"])
                .arg(original.canonicalize()?)
                .arg(&disk)
                .arg("20G")
                .run()?;
            let unit = |name: &str| {
                Ok(
                    json!({"name": name, "enabled": !name.contains('@'), "contents": fs::read_to_string(tools::repository().join(UNITS).join(name))?}),
                )
            };
            let units = ["lab-shell.socket", "lab-shell@.service", "kubelet.service"]
                .map(unit)
                .into_iter()
                .collect::<Result<Vec<Value>>>()?;
            let hosts = json!({"path": "/etc/hosts", "overwrite": true, "contents": {"source": crate::data_url("10.0.2.2 localhost\n")}});
            let config =
                json!({"ignition": {"version": "3.4.0"}, "storage": {"files": [hosts]}, "systemd": {"units": units}});
            let config = format!(
                "name=opt/com.coreos/config,file={}",
                sandbox.write("ignition.json", config.to_string())?.display()
            );
            Ok([drive(&disk, "qcow2"), ["-fw_cfg".to_owned(), config]].concat())
        }
        Guest::Assembled { directory, tools: extra } => {
            let (tree, archive) = (sandbox.dir().join("tree"), sandbox.dir().join("base.tar"));
            tools::command("cp").arg("-a").arg(directory.join("root")).arg(&tree).run()?;
            extra.iter().try_for_each(|extra| {
                tools::command("cp")
                    .args(["-a", "--remove-destination"])
                    .arg(extra.join("usr"))
                    .arg(&tree)
                    .run()
                    .map(drop)
            })?;
            tools::command("tar")
                .args(["--create", "--numeric-owner", "--file"])
                .arg(&archive)
                .arg("-C")
                .arg(&tree)
                .arg(".")
                .run()?;
            registry.crane(&["append", "--oci-empty-base", "--new_tag", base, "--new_layer"]).arg(&archive).run()?;
            registry
                .crane(&[
                    "mutate",
                    base,
                    "--set-platform",
                    "linux/amd64",
                    "--label",
                    "containers.bootc=1",
                    "--label",
                    "ostree.bootable=true",
                ])
                .run()?;
            let sysroot = Sysroot(sandbox.subdir("guest")?);
            sysroot.install(
                &tree,
                "syslinux",
                &["root=LABEL=root", "rw", "console=ttyS0", "quiet", "mitigations=off"],
            )?;
            sysroot.repository(&["config", "unset", "core.fsync"]).run()?;
            tools::command("mkfs.ext4")
                .args(["-q", "-L", "root", "-d"])
                .arg(sysroot.0.join("sysroot"))
                .arg(&disk)
                .arg("4G")
                .run()?;
            fs::copy(directory.join("grub.img"), sandbox.dir().join("grub"))?;
            Ok([drive(&sandbox.dir().join("grub"), "raw"), drive(&disk, "raw")].concat())
        }
    }
}

fn start(guest: &Guest) -> Result<(Lab, Arc<Vm>)> {
    let sandbox = Sandbox::new()?;
    // In the guest, `localhost` is this machine.
    let registry = Registry::start_in(&sandbox, &json!({}))?;
    let (host, disks) =
        (registry.host.replace("127.0.0.1", "localhost"), prepare(guest, &registry, &registry.reference("os:base"))?);
    let (shell, mut qemu) = (sandbox.port()?, sandbox.command("qemu-system-x86_64"));
    qemu.args([
        "-accel", "tcg", "-cpu", "Nehalem", "-m", "2048", "-display", "none", "-serial", "stdio", "-monitor", "none",
    ])
    .args(disks);
    qemu.args(["-nic", &format!("user,model=virtio-net-pci,hostfwd=tcp:127.0.0.1:{shell}-:2222")]);
    let vm = Arc::new(Vm { qemu: sandbox.spawn("qemu", qemu)?, shell });
    let settings = json!({"base": format!("{host}/os:base"), "registry": {"repository": format!("{host}/laminate"), "insecure": [host]}});
    let mut lab = Lab::start(Options { nodes: 0, settings, sandbox: Some(sandbox), ..Options::default() })?;
    lab.registry = registry;
    lab.api.create("nodes", &kubelet::node("guest"))?;

    wait_within(PATIENCE, "the guest to boot", || vm.boot_id()).map_err(|error| error.context(vm.qemu.log_tail(30)))?;
    vm.run_with("mkdir -p /var/lab && cat >/var/lab/laminate && chmod +x /var/lab/laminate && { chcon -t bin_t /var/lab/laminate 2>/dev/null; true; }", &fs::read(tools::laminate()?)?)?;
    vm.run_with("cat >/var/lab/ca.crt", &fs::read(&lab.plane.authority.0.certificate)?)?;
    let mut config: Value =
        serde_json::from_slice(&fs::read(lab.plane.account_kubeconfig("laminate-daemon", Some("guest"))?)?)?;
    let server = format!("https://{}", lab.plane.address().replace("127.0.0.1", "10.0.2.2"));
    config["clusters"][0]["cluster"] =
        json!({"server": server, "tls-server-name": "127.0.0.1", "certificate-authority": "/var/lab/ca.crt"});
    vm.run_with("cat >/var/lab/new && mv /var/lab/new /var/lab/kubeconfig && sync", config.to_string().as_bytes())?;
    let api = lab.api.clone();
    keep(&vm, move |vm| {
        std::thread::sleep(Duration::from_secs(9));
        kubelet::report(&api, "guest", &vm.boot_id()?, true).and_then(|()| kubelet::heartbeat(&api, "guest"))
    });
    Ok((lab, vm))
}

/// `recordings` is given what the host's tools print along the way.
pub fn run(guest: &Guest, recordings: &Path, say: &dyn Fn(&str)) -> Result<()> {
    let (lab, vm) = start(guest)?;
    say(&format!("The guest is up; its shell is on port {}.", vm.shell));
    let journal = || vm.run("journalctl --no-pager -n 60").unwrap_or_else(|_| vm.qemu.log_tail(40));
    lab.sandbox.hold_if_failed(scenario(&lab, &vm, recordings, say).with_context(journal))
}

fn scenario(lab: &Lab, vm: &Vm, recordings: &Path, say: &dyn Fn(&str)) -> Result<()> {
    let started = Instant::now();
    let passed = |what: &str| say(&format!("{:>4} s  {what}", started.elapsed().as_secs()));
    let settle =
        || lab.laminate(&["status", "worker", "--wait", "--timeout", &format!("{}m", PATIENCE.as_secs() / 60)]).run();
    let has = |path: &str, text: &str| {
        vm.run(&format!("cat {path}")).and_then(|found| require(found == text, &format!("{path} is {found:?}")))
    };
    let has_live_change = || has("/etc/live", "two").and(has("/usr/local/bin/live", "two"));
    let record = |state: &str| {
        fs::create_dir_all(recordings)?;
        for (tool, command) in [
            ("rpm-ostree", "rpm-ostree status --json"),
            ("bootc", "bootc status --format json"),
            ("ostree", "ostree admin status"),
        ] {
            vm.run(&format!("{command} 2>/dev/null"))
                .map_or(Ok(()), |output| fs::write(recordings.join(format!("{tool}-{state}.txt")), output + "\n"))?;
        }
        anyhow::Ok(())
    };
    let live = |text: &str| lab.write_files("50-live", &[("/etc/live", text), ("/usr/local/bin/live", text)]);
    let pause = |paused: bool| lab.api.patch("machineconfigpools", "worker", &json!({"spec": {"paused": paused}}));

    vm.run("echo '# local' >>/etc/resolv.conf")?;
    let unmanaged = vm.run("cat /etc/resolv.conf")?;
    live("one")?;
    lab.api.apply(
        "machineconfigs",
        &machine_config("50-args", "worker", json!({"kernelArguments": ["lab.first=1 lab.second"]})),
    )?;
    let rules =
        ["/etc/live", "/usr/local/bin"].map(|path| json!({"path": path, "actions": [{"type": "DaemonReload"}]}));
    let spec = json!({"settle": "0s", "disruption": {"files": rules}});
    lab.api.create("layeredpools", &json!({"apiVersion": "laminate.dev/v1alpha1", "kind": "LayeredPool", "metadata": {"name": "worker"}, "spec": spec}))?;
    lab.laminate(&["enable", "worker"]).run().and_then(|_| settle())?;
    has("/usr/etc/live", "one").and(has("/usr/local/bin/live", "one"))?;
    ensure!(vm.run("cat /proc/cmdline")?.contains("lab.first=1 lab.second"));
    let report: Value = serde_json::from_str(&lab.annotation("guest", "laminate.dev/report")?)?;
    passed(&format!("{}: the first rebase, with kernel arguments, in one reboot", report["backend"]));

    let boot = vm.boot_id()?;
    live("two").and_then(|()| settle())?;
    has_live_change()?;
    ensure!(vm.boot_id()? == boot, "it rebooted");
    passed("a live change, with no reboot");

    vm.cut_power()?;
    has_live_change().and(has("/usr/etc/live", "one"))?;
    passed("a power cut after the live change: the old image boots, with the new files");

    pause(true)?;
    lab.api.apply(
        "machineconfigs",
        &machine_config(
            "60-bad",
            "worker",
            json!({"config": {"ignition": {"version": "3.4.0"}, "systemd": {"units": [
        {"name": "systemd-networkd.service", "mask": true}, {"name": "NetworkManager.service", "mask": true}]}}}),
        ),
    )?;
    let is_staged = || {
        let (history, staged) = (lab.history()?, lab.annotation("guest", "laminate.dev/stagedImage")?);
        require(history.len() == 3 && staged == history[0]["image"], "nothing is staged")
    };
    wait_within(PATIENCE, "staging", is_staged)?;
    record("staged")?;
    vm.cut_power()?;
    has_live_change().and(has("/usr/etc/live", "one"))?;
    passed("a power cut while the next image was staged: it is not booted");

    lab.configure(json!({"rollout": {"nodeTimeout": "45s"}}))?;
    pause(false)?;
    wait_within(PATIENCE, "the rollback", || {
        require(lab.history()?.len() == 4 && lab.history()?[0]["outcome"] == "Succeeded", "it is not back")
    })?;
    has_live_change().and(has("/etc/resolv.conf", &unmanaged))?;
    record("returned")?;
    passed(&format!(
        "an image without a network, from which the node returned unaided: {}",
        lab.history()?[1]["message"]
    ));
    Ok(())
}
