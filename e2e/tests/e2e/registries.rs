use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use laminate_e2e::pki::Authority;
use laminate_e2e::proxy::{self, Verdict};
use laminate_e2e::{Layer, Registry, Run, Sandbox, tools};
use serde_json::{Value, json};

use crate::{assert_has, file, ignition};

fn build(sandbox: &Sandbox, config: &Value, base: &str, tag: &str) -> Result<Command> {
    let mut command = sandbox.laminate(&["build", "--base", base, "--tag", tag])?;
    command.arg(sandbox.write("config.json", config.to_string())?);
    Ok(command)
}

fn motd(text: &str) -> Value {
    ignition(
        "a",
        json!({"storage": {"files": [file("/etc/motd", text, 0o644)]}}),
    )
}

#[test]
fn a_built_image_is_valid_has_what_was_declared_and_downloads_its_base_once() -> Result<()> {
    let registry = Registry::start()?;
    let (sandbox, base, tag) = (
        &registry.sandbox,
        registry.push_base()?,
        registry.reference("out:a"),
    );
    let mut owned = file("/etc/app/key.conf", "one", 0o640);
    (owned["user"], owned["group"]) = (json!({"name": "core"}), json!({"id": 10}));
    let appended = ["/etc/chrony.conf", "/usr/lib/tmpfiles.d/var.conf"]
        .map(|path| json!({"path": path, "append": [{"source": "data:,%23more"}]}));
    let secret = file("/var/lib/kubelet/config.json", "hunter2", 0o600);
    let config = ignition(
        "a",
        json!({"storage": {"files": [owned, appended[0], appended[1], secret]}}),
    );
    let outcome = build(sandbox, &config, &base.reference, &tag)?.outcome()?;
    assert_has(
        &outcome.stderr,
        "/var/lib/kubelet/config.json is secret and was left out",
    );
    let image = outcome.stdout.trim();
    assert_eq!(image, registry.pin(&tag)?);
    registry.crane(&["validate", "--remote", image]).run()?;

    let (archive, flat) = (sandbox.dir().join("flat.tar"), sandbox.subdir("flat")?);
    registry.crane(&["export", image]).arg(&archive).run()?;
    tools::command("tar")
        .args(["--numeric-owner", "-xpf"])
        .arg(&archive)
        .arg("-C")
        .arg(&flat)
        .run()?;
    let metadata = flat.join("etc/app/key.conf").metadata()?;
    assert_eq!(
        (metadata.mode() & 0o7777, metadata.uid(), metadata.gid()),
        (0o640, 1000, 10)
    );
    for path in ["etc/chrony.conf", "usr/lib/tmpfiles.d/var.conf"] {
        assert_eq!(
            fs::read_to_string(flat.join(path))?,
            fs::read_to_string(base.tree.join(path))? + "#more"
        );
    }
    assert!(!String::from_utf8_lossy(&fs::read(archive)?).contains("hunter2"));
    let labels = &registry.crane(&["config", image]).json()?["config"]["Labels"];
    assert_eq!(
        (
            &labels["ostree.bootable"],
            &labels["io.openshift.machineconfig.pool"]
        ),
        (&json!("true"), &json!("worker"))
    );

    let before = registry.requests().len();
    build(
        sandbox,
        &motd("two"),
        &base.reference,
        &registry.reference("other:a"),
    )?
    .run()?;
    assert_eq!(
        build(sandbox, &config, &base.reference, &tag)?.run()?,
        image
    );
    let requests = registry.requests().split_off(before);
    assert!(
        requests
            .iter()
            .any(|request| request.path.contains("mount=") && request.status == 201)
    );
    assert!(
        !requests
            .iter()
            .any(|request| request.method == "GET" && request.path.contains("/blobs/")),
        "{requests:#?}"
    );
    Ok(())
}

#[test]
fn an_index_docker_manifests_and_zstd_layers_are_built_on() -> Result<()> {
    let registry = Registry::start()?;
    let (base, arm, index) = (
        registry.push_base()?,
        registry.reference("os/coreos:arm"),
        registry.reference("os/coreos:multi"),
    );
    registry.push_layer(
        &base.reference,
        &Layer::default().file("/etc/chrony.conf", 0o644, "arm\n"),
        &arm,
    )?;
    registry
        .crane(&["mutate", &arm, "--set-platform", "linux/s390x"])
        .run()?;
    registry
        .crane(&[
            "index",
            "append",
            "-m",
            &base.reference,
            "-m",
            &arm,
            "-t",
            &index,
        ])
        .run()?;
    let image = build(
        &registry.sandbox,
        &motd("a"),
        &index,
        &registry.reference("out:multi"),
    )?
    .run()?;
    assert_eq!(
        registry.crane(&["manifest", &image]).json()?["manifests"][1]["platform"]["architecture"],
        "s390x"
    );
    registry.crane(&["validate", "--remote", &image]).run()?;

    for (name, flags) in [
        ("docker", ["--format", "v2s2"]),
        ("zstd", ["--dest-compress-format", "zstd"]),
    ] {
        let (other, copied) = (Registry::start()?, registry.sandbox.dir().join(name));
        let (plain, converted) = (format!("dir:{}", copied.display()), other.reference(name));
        let skopeo = || registry.sandbox.command("skopeo");
        skopeo()
            .args([
                "copy",
                "--src-tls-verify=false",
                "--dest-decompress",
                &format!("docker://{}", base.reference),
                &plain,
            ])
            .run()?;
        skopeo()
            .args(["copy", "--dest-tls-verify=false"])
            .args(flags)
            .args([&plain, &format!("docker://{converted}")])
            .run()?;
        let image = build(
            &other.sandbox,
            &motd("a"),
            &converted,
            &registry.reference(&format!("{name}:a")),
        )?
        .run()?;
        assert_has(
            registry.crane(&["manifest", &image]).json()?["layers"][0]["mediaType"]
                .as_str()
                .unwrap(),
            name,
        );
        registry.crane(&["export", &image, "/dev/null"]).run()?;
    }
    Ok(())
}

#[test]
fn a_registry_with_tls_and_a_password_says_what_it_lacks() -> Result<()> {
    let open = Registry::start()?;
    let (sandbox, base) = (&open.sandbox, open.push_base()?);
    let authority = Authority::new(sandbox, "registry")?;
    let pair = authority.issue("server", "/CN=registry", "IP:127.0.0.1")?;
    let passwords = sandbox.write(
        "htpasswd",
        tools::command("htpasswd")
            .args(["-nbB", "user", "hunter2"])
            .run()?,
    )?;
    let config = json!({"auth": {"htpasswd": {"realm": "lab", "path": passwords}}, "http": {"tls": {"certificate": pair.certificate, "key": pair.key}}});
    let closed = Registry::start_in(sandbox, &config)?;
    let attempt = || {
        build(
            sandbox,
            &motd("a"),
            &base.reference,
            &closed.reference("out:a"),
        )
    };
    assert_has(&attempt()?.refusal()?, "--ca-file");
    for (password, works) in [("stale", false), ("hunter2", true)] {
        sandbox.write(
            "home/.docker/config.json",
            json!({"auths": {&closed.host: {"username": "user", "password": password}}})
                .to_string(),
        )?;
        let outcome = attempt()?
            .arg("--ca-file")
            .arg(&authority.0.certificate)
            .outcome()?;
        assert_eq!(
            (
                outcome.code == Some(0),
                outcome.stderr.contains("check the login")
            ),
            (works, !works),
            "{}",
            outcome.stderr
        );
    }
    Ok(())
}

#[test]
fn tokens_are_renewed_and_refusals_and_cut_transfers_are_retried() -> Result<()> {
    let (source, target) = (Registry::start()?, Registry::start()?);
    let (sandbox, base) = (&source.sandbox, source.push_base()?);
    let (generation, downloads) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let flaky = proxy::start(sandbox, &source.host, move |head| {
        match head
            .contains("/blobs/")
            .then(|| downloads.fetch_add(1, Ordering::SeqCst))
        {
            Some(0) => Verdict::Answer(429, "Retry-After: 1\r\n".into(), String::new()),
            Some(1) => Verdict::Answer(503, String::new(), String::new()),
            Some(3 | 4) => Verdict::Cut(900),
            _ => Verdict::Pass,
        }
    })?;
    let guarded = proxy::start(sandbox, &target.host, move |head| {
        let host = head
            .lines()
            .find_map(|line| line.strip_prefix("host: "))
            .unwrap_or_default();
        // Every token is withdrawn at the first push of a manifest.
        let now = if head.contains("/manifests/") {
            generation.fetch_max(1, Ordering::SeqCst).max(1)
        } else {
            generation.load(Ordering::SeqCst)
        };
        match head {
            _ if head.starts_with("GET /token?") && head.contains("Basic dXNlcjpwYXNz") => {
                Verdict::Answer(
                    200,
                    String::new(),
                    json!({"token": format!("t{now}")}).to_string(),
                )
            }
            _ if head.contains(&format!("Bearer t{now}")) => Verdict::Pass,
            _ => Verdict::Answer(
                401,
                format!(
                    "WWW-Authenticate: Bearer realm=\"http://{host}/token\",service=\"lab\"\r\n"
                ),
                String::new(),
            ),
        }
    })?;
    let auth = sandbox.write(
        "auth.json",
        json!({"auths": {&guarded: {"auth": "dXNlcjpwYXNz"}}}).to_string(),
    )?;
    build(
        sandbox,
        &motd("a"),
        &base.reference.replace(&source.host, &flaky),
        &format!("{guarded}/out:a"),
    )?
    .arg("--authfile")
    .arg(auth)
    .run()?;
    target
        .crane(&["validate", "--remote", &target.reference("out:a")])
        .run()
        .map(drop)
}

#[test]
fn a_mirror_and_a_proxy_stand_in_for_a_registry_that_is_out_of_reach() -> Result<()> {
    let registry = Registry::start()?;
    let (sandbox, _) = (&registry.sandbox, registry.push_base()?);
    let attempt = |base: &str| build(sandbox, &motd("a"), base, &registry.reference("out:a"));
    let gone = format!("127.0.0.1:{}", sandbox.port()?);
    let mirrors = sandbox.write(
        "registries.conf",
        format!(
            "[[registry]]\nlocation = '{gone}'\nmirror = [{{location = '{}'}}]",
            registry.host
        ),
    )?;
    let mirrored = attempt(&format!("{gone}/os/coreos:stable"))?
        .arg("--registries-conf")
        .arg(mirrors)
        .run()?;

    let no_tunnels = |head: &str| {
        if head.starts_with("CONNECT") {
            Verdict::Answer(403, String::new(), String::new())
        } else {
            Verdict::Pass
        }
    };
    let proxy = format!(
        "http://{}",
        proxy::start(sandbox, &registry.host, no_tunnels)?
    );
    let mut proxied = attempt("registry.invalid/os/coreos:stable")?;
    proxied
        .args(["--insecure-registry", "registry.invalid"])
        .env("HTTP_PROXY", &proxy)
        .env("HTTPS_PROXY", &proxy);
    assert_eq!(proxied.run()?, mirrored);
    Ok(())
}

#[test]
fn a_remote_source_needs_permission_and_the_right_hash() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let server = proxy::start(&sandbox, "", |head| {
        match head.starts_with("GET /files/a ") {
            true => Verdict::Answer(200, String::new(), "remote".into()),
            false => Verdict::Answer(302, "Location: /private\r\n".into(), String::new()),
        }
    })?;
    let hash = tools::command("sha256sum").run_with(b"remote")?[..64].to_owned();
    let render = |name: &str, hash: &str, allowed: &str| {
        let contents = json!({"source": format!("http://{server}/files/{name}"), "verification": {"hash": format!("sha256-{hash}")}});
        let config = ignition(
            "a",
            json!({"storage": {"files": [{"path": "/etc/a", "contents": contents}]}}),
        );
        sandbox
            .laminate(&[
                "render",
                "-",
                "-o",
                "json",
                "--allow-remote",
                &format!("http://{server}/{allowed}"),
            ])?
            .outcome_with(config.to_string().as_bytes())
    };
    assert_has(&render("a", &hash, "files")?.stdout, &hash);
    assert_has(&render("a", &hash, "other")?.stderr, "is not allowed");
    assert_has(
        &render("a", &"0".repeat(64), "files")?.stderr,
        "do not match verification.hash",
    );
    assert_has(
        &render("b", &hash, "files")?.stderr,
        "redirects to a URL that is not allowed",
    );
    Ok(())
}
