//! `laminate build` and `laminate render`, which need no cluster, against real registries: the
//! images that come out, the formats that go in, logins, mirrors and unreliable networks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use laminate_e2e::pki::Authority;
use laminate_e2e::proxy::{self, Verdict};
use laminate_e2e::{Base, Layer, Registry, Run, Sandbox, tools};
use serde_json::{Value, json};

use crate::{assert_has, file, ignition};

/// `user:pass` in base64.
const LOGIN: &str = "dXNlcjpwYXNz";

fn build(sandbox: &Sandbox, config: &Value, base: &str, tag: &str) -> Result<Command> {
    let mut command = sandbox.laminate(&["build", "--base", base, "--tag", tag])?;
    command.arg(sandbox.write("config.json", config.to_string())?);
    Ok(command)
}

fn motd(text: &str) -> Value {
    let motd = file("/etc/motd", text, 0o644);
    ignition("a", json!({"storage": {"files": [motd]}}))
}

#[test]
fn a_built_image_is_valid_has_what_was_declared_and_downloads_its_base_once() -> Result<()> {
    let registry = Registry::start()?;
    let sandbox = &registry.sandbox;
    let base = registry.push_base()?;
    let tag = registry.reference("out:a");
    let config = config_with_an_owner_appends_and_a_secret();

    let outcome = build(sandbox, &config, &base.reference, &tag)?.outcome()?;

    let warning = "/var/lib/kubelet/config.json is secret and was left out";
    assert_has(&outcome.stderr, warning);
    let image = outcome.stdout.trim();
    assert_eq!(image, registry.pin(&tag)?);
    registry.crane(&["validate", "--remote", image]).run()?;
    the_files_are_as_declared(&registry, &base, image)?;
    the_labels_name_ostree_and_the_pool(&registry, image)?;

    let requests_before = registry.requests().len();
    let other_tag = registry.reference("other:a");
    build(sandbox, &motd("two"), &base.reference, &other_tag)?.run()?;
    let rebuilt = build(sandbox, &config, &base.reference, &tag)?.run()?;

    assert_eq!(rebuilt, image);
    assert_layers_were_mounted_and_not_downloaded(&registry, requests_before);
    Ok(())
}

fn config_with_an_owner_appends_and_a_secret() -> Value {
    let mut owned = file("/etc/app/key.conf", "one", 0o640);
    owned["user"] = json!({"name": "core"});
    owned["group"] = json!({"id": 10});
    let append_to = |path: &str| json!({"path": path, "append": [{"source": "data:,%23more"}]});

    let files = [
        owned,
        append_to("/etc/chrony.conf"),
        append_to("/usr/lib/tmpfiles.d/var.conf"),
        file("/var/lib/kubelet/config.json", "hunter2", 0o600),
    ];
    ignition("a", json!({"storage": {"files": files}}))
}

fn the_files_are_as_declared(registry: &Registry, base: &Base, image: &str) -> Result<()> {
    let archive = registry.sandbox.dir().join("flat.tar");
    let tree = registry.sandbox.subdir("flat")?;
    registry.crane(&["export", image]).arg(&archive).run()?;
    tools::command("tar")
        .args(["--numeric-owner", "-xpf"])
        .arg(&archive)
        .arg("-C")
        .arg(&tree)
        .run()?;

    let owned = tree.join("etc/app/key.conf").metadata()?;
    assert_eq!(owned.mode() & 0o7777, 0o640);
    assert_eq!(owned.uid(), 1000);
    assert_eq!(owned.gid(), 10);

    for path in ["etc/chrony.conf", "usr/lib/tmpfiles.d/var.conf"] {
        let appended = fs::read_to_string(tree.join(path))?;
        let original = fs::read_to_string(base.tree.join(path))?;
        assert_eq!(appended, original + "#more");
    }

    let everything = fs::read(archive)?;
    assert!(!String::from_utf8_lossy(&everything).contains("hunter2"));
    Ok(())
}

fn the_labels_name_ostree_and_the_pool(registry: &Registry, image: &str) -> Result<()> {
    let image_config = registry.crane(&["config", image]).json()?;

    let labels = &image_config["config"]["Labels"];
    assert_eq!(labels["ostree.bootable"], "true");
    assert_eq!(labels["io.openshift.machineconfig.pool"], "worker");
    Ok(())
}

fn assert_layers_were_mounted_and_not_downloaded(registry: &Registry, requests_before: usize) {
    let requests = registry.requests().split_off(requests_before);

    let has_mounted = requests
        .iter()
        .any(|request| request.path.contains("mount=") && request.status == 201);
    assert!(has_mounted);

    let has_downloaded = requests
        .iter()
        .any(|request| request.method == "GET" && request.path.contains("/blobs/"));
    assert!(!has_downloaded, "{requests:#?}");
}

#[test]
fn an_index_docker_manifests_and_zstd_layers_are_built_on() -> Result<()> {
    let registry = Registry::start()?;
    let base = registry.push_base()?.reference;

    an_index_gives_an_index(&registry, &base)?;

    let as_docker = ["--format", "v2s2"];
    a_converted_base_keeps_its_format(&registry, &base, "docker", as_docker)?;

    let as_zstd = ["--dest-compress-format", "zstd"];
    a_converted_base_keeps_its_format(&registry, &base, "zstd", as_zstd)
}

fn an_index_gives_an_index(registry: &Registry, base: &str) -> Result<()> {
    let foreign = registry.reference("os/coreos:arm");
    let layer = Layer::default().file("/etc/chrony.conf", 0o644, "arm\n");
    registry.push_layer(base, &layer, &foreign)?;
    registry
        .crane(&["mutate", &foreign, "--set-platform", "linux/s390x"])
        .run()?;
    let index = registry.reference("os/coreos:multi");
    registry
        .crane(&["index", "append", "-m", base, "-m", &foreign, "-t", &index])
        .run()?;

    let tag = registry.reference("out:multi");
    let image = build(&registry.sandbox, &motd("a"), &index, &tag)?.run()?;

    let built = registry.crane(&["manifest", &image]).json()?;
    assert_eq!(built["manifests"][1]["platform"]["architecture"], "s390x");
    registry.crane(&["validate", "--remote", &image]).run()?;
    Ok(())
}

/// `format` is a word of the layers' media type, once skopeo has copied the base with `flags`.
fn a_converted_base_keeps_its_format(
    registry: &Registry,
    base: &str,
    format: &str,
    flags: [&str; 2],
) -> Result<()> {
    let other = Registry::start()?;
    let directory = format!("dir:{}", registry.sandbox.dir().join(format).display());
    let converted = other.reference(format);
    let skopeo = || registry.sandbox.command("skopeo");
    skopeo()
        .args(["copy", "--src-tls-verify=false", "--dest-decompress"])
        .args([&format!("docker://{base}"), &directory])
        .run()?;
    skopeo()
        .args(["copy", "--dest-tls-verify=false"])
        .args(flags)
        .args([&directory, &format!("docker://{converted}")])
        .run()?;

    let tag = registry.reference(&format!("{format}:a"));
    let image = build(&other.sandbox, &motd("a"), &converted, &tag)?.run()?;

    let manifest = registry.crane(&["manifest", &image]).json()?;
    assert_has(manifest["layers"][0]["mediaType"].as_str().unwrap(), format);
    registry.crane(&["export", &image, "/dev/null"]).run()?;
    Ok(())
}

#[test]
fn a_registry_with_tls_and_a_password_says_what_it_lacks() -> Result<()> {
    let open = Registry::start()?;
    let sandbox = &open.sandbox;
    let base = open.push_base()?;
    let authority = Authority::new(sandbox, "registry")?;
    let closed = start_closed_registry(sandbox, &authority)?;
    let tag = closed.reference("out:a");
    let attempt = || build(sandbox, &motd("a"), &base.reference, &tag);

    assert_has(&attempt()?.refusal()?, "--ca-file");

    for (password, works) in [("stale", false), ("hunter2", true)] {
        let logins = json!({"auths": {&closed.host: {"username": "user", "password": password}}});
        sandbox.write("home/.docker/config.json", logins.to_string())?;

        let outcome = attempt()?
            .arg("--ca-file")
            .arg(&authority.0.certificate)
            .outcome()?;

        let stderr = &outcome.stderr;
        assert_eq!(outcome.code == Some(0), works, "{stderr}");
        assert_eq!(stderr.contains("check the login"), !works, "{stderr}");
    }
    Ok(())
}

/// It has a certificate from `authority`, and admits `user` with the password `hunter2`.
fn start_closed_registry(sandbox: &Sandbox, authority: &Authority) -> Result<Registry> {
    let pair = authority.issue("server", "/CN=registry", "IP:127.0.0.1")?;
    let passwords = tools::command("htpasswd")
        .args(["-nbB", "user", "hunter2"])
        .run()?;
    let password_file = sandbox.write("htpasswd", passwords)?;

    let config = json!({
        "auth": {"htpasswd": {"realm": "lab", "path": password_file}},
        "http": {"tls": {"certificate": pair.certificate, "key": pair.key}},
    });
    Registry::start_in(sandbox, &config)
}

#[test]
fn tokens_are_renewed_and_refusals_and_cut_transfers_are_retried() -> Result<()> {
    let source = Registry::start()?;
    let target = Registry::start()?;
    let sandbox = &source.sandbox;
    let base = source.push_base()?;
    let flaky = start_flaky_proxy(sandbox, &source.host)?;
    let guarded = start_token_proxy(sandbox, &target.host)?;
    let logins = json!({"auths": {&guarded: {"auth": LOGIN}}});
    let auth_file = sandbox.write("auth.json", logins.to_string())?;

    let flaky_base = base.reference.replace(&source.host, &flaky);
    let guarded_tag = format!("{guarded}/out:a");
    build(sandbox, &motd("a"), &flaky_base, &guarded_tag)?
        .arg("--authfile")
        .arg(auth_file)
        .run()?;

    let image = target.reference("out:a");
    target.crane(&["validate", "--remote", &image]).run()?;
    Ok(())
}

/// It refuses the first two requests for a blob, and cuts two later ones short.
fn start_flaky_proxy(sandbox: &Sandbox, upstream: &str) -> Result<String> {
    let downloads = AtomicUsize::new(0);

    proxy::start(sandbox, upstream, move |head| {
        if !head.contains("/blobs/") {
            return Verdict::Pass;
        }

        match downloads.fetch_add(1, Ordering::SeqCst) {
            0 => Verdict::Answer(429, "Retry-After: 1\r\n".into(), String::new()),
            1 => Verdict::Answer(503, String::new(), String::new()),
            3 | 4 => Verdict::Cut(900),
            _ => Verdict::Pass,
        }
    })
}

/// It asks for a bearer token, which it gives out for `LOGIN`.
fn start_token_proxy(sandbox: &Sandbox, upstream: &str) -> Result<String> {
    let generation = AtomicUsize::new(0);

    proxy::start(sandbox, upstream, move |head| {
        // Every token is withdrawn at the first push of a manifest.
        if head.contains("/manifests/") {
            generation.store(1, Ordering::SeqCst);
        }
        let token = format!("t{}", generation.load(Ordering::SeqCst));

        if head.starts_with("GET /token?") && head.contains(&format!("Basic {LOGIN}")) {
            return Verdict::Answer(200, String::new(), json!({"token": token}).to_string());
        }
        if head.contains(&format!("Bearer {token}")) {
            return Verdict::Pass;
        }

        let host = head
            .lines()
            .find_map(|line| line.strip_prefix("host: "))
            .unwrap_or_default();
        let challenge =
            format!("WWW-Authenticate: Bearer realm=\"http://{host}/token\",service=\"lab\"\r\n");
        Verdict::Answer(401, challenge, String::new())
    })
}

#[test]
fn a_mirror_and_a_proxy_stand_in_for_a_registry_that_is_out_of_reach() -> Result<()> {
    let registry = Registry::start()?;
    let sandbox = &registry.sandbox;
    registry.push_base()?;
    let build_on = |base: &str| build(sandbox, &motd("a"), base, &registry.reference("out:a"));

    let gone = format!("127.0.0.1:{}", sandbox.port()?);
    let mirror = &registry.host;
    let mirrors =
        format!("[[registry]]\nlocation = '{gone}'\nmirror = [{{location = '{mirror}'}}]");
    let registries_conf = sandbox.write("registries.conf", mirrors)?;
    let mirrored = build_on(&format!("{gone}/os/coreos:stable"))?
        .arg("--registries-conf")
        .arg(registries_conf)
        .run()?;

    let address = proxy::start(sandbox, &registry.host, refuse_tunnels)?;
    let proxy = format!("http://{address}");
    let proxied = build_on("registry.invalid/os/coreos:stable")?
        .args(["--insecure-registry", "registry.invalid"])
        .env("HTTP_PROXY", &proxy)
        .env("HTTPS_PROXY", &proxy)
        .run()?;

    assert_eq!(proxied, mirrored);
    Ok(())
}

fn refuse_tunnels(head: &str) -> Verdict {
    if head.starts_with("CONNECT") {
        Verdict::Answer(403, String::new(), String::new())
    } else {
        Verdict::Pass
    }
}

#[test]
fn a_remote_source_needs_permission_and_the_right_hash() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let server = proxy::start(&sandbox, "", serve_one_file)?;
    let checksum_line = tools::command("sha256sum").run_with(b"remote")?;
    let hash = &checksum_line[..64];
    let render = |name: &str, hash: &str, allowed_directory: &str| {
        let config = remote_config(&format!("http://{server}/files/{name}"), hash);
        let allowed = format!("http://{server}/{allowed_directory}");
        sandbox
            .laminate(&["render", "-", "-o", "json", "--allow-remote", &allowed])?
            .outcome_with(config.to_string().as_bytes())
    };

    let fetched = render("a", hash, "files")?;
    assert_has(&fetched.stdout, hash);

    let forbidden = render("a", hash, "other")?;
    assert_has(&forbidden.stderr, "is not allowed");

    let mismatched = render("a", &"0".repeat(64), "files")?;
    assert_has(&mismatched.stderr, "do not match verification.hash");

    let redirected = render("b", hash, "files")?;
    assert_has(&redirected.stderr, "redirects to a URL that is not allowed");
    Ok(())
}

fn serve_one_file(head: &str) -> Verdict {
    if head.starts_with("GET /files/a ") {
        Verdict::Answer(200, String::new(), "remote".into())
    } else {
        Verdict::Answer(302, "Location: /private\r\n".into(), String::new())
    }
}

fn remote_config(url: &str, hash: &str) -> Value {
    let contents = json!({"source": url, "verification": {"hash": format!("sha256-{hash}")}});
    let remote = json!({"path": "/etc/a", "contents": contents});
    ignition("a", json!({"storage": {"files": [remote]}}))
}
