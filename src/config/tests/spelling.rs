//! A rendered config's name depends on what the configs mean, and not on how they are written.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{file, files, gzip, gzip_contents, input, render, seeded, versioned};
use crate::config::data_url;
use crate::config::rendered::Rendered;

#[test]
fn the_name_of_a_known_config_never_changes() {
    let config = files("a", json!([file("/etc/a", "text")]));

    let rendered = render(&[config]).unwrap().rendered;

    assert_eq!(
        rendered.name("worker"),
        "rendered-worker-06f33f35e299c364e15a4f459f9039ae"
    );
}

/// A file, and two numbers that each pick a way to write it.
#[derive(Debug)]
struct Sample {
    bytes: Vec<u8>,
    mode: u32,
    spellings: [u8; 2],
}

/// By path.
fn samples() -> impl Strategy<Value = BTreeMap<String, Sample>> {
    let bytes = prop::collection::vec(any::<u8>(), 0..40);
    let mode = prop::sample::select(vec![0o644, 0o600, 0o755]);
    let sample = (bytes, mode, any::<[u8; 2]>()).prop_map(|(bytes, mode, spellings)| Sample {
        bytes,
        mode,
        spellings,
    });

    prop::collection::btree_map("/etc/[a-c]{1,2}/[a-z]\\.conf", sample, 0..8)
}

fn spell(path: &str, sample: &Sample, spelling: u8) -> Value {
    let bytes = &sample.bytes;
    let percents: String = bytes.iter().map(|byte| format!("%{byte:02x}")).collect();
    let (head, tail) = bytes.split_at(bytes.len() / 2);

    let mut file = match spelling % 4 {
        0 => json!({
            "contents": {"source": format!("data:,{percents}")},
            "overwrite": true,
        }),
        1 => json!({
            "contents": gzip_contents(&gzip(bytes)),
            "user": {"name": "root"},
        }),
        2 => json!({
            "contents": {"source": data_url::encode(head)},
            "append": [{"source": data_url::encode(tail)}],
        }),
        _ => json!({
            "contents": {"source": data_url::encode(bytes)},
            "group": {"id": 0},
        }),
    };

    file["path"] = json!(path);
    let spells_out_defaults = spelling > 127;
    if sample.mode != 0o644 || spells_out_defaults {
        file["mode"] = json!(sample.mode);
    }

    file
}

fn render_as_one_config(samples: &BTreeMap<String, Sample>) -> Rendered {
    let all = samples
        .iter()
        .map(|(path, sample)| spell(path, sample, sample.spellings[0]));

    render(&[files("all", all.collect())]).unwrap().rendered
}

/// The spelling also picks each config's Ignition version and its place in the order.
fn render_as_a_config_each(samples: &BTreeMap<String, Sample>) -> Rendered {
    let mut inputs = Vec::new();
    for (index, (path, sample)) in samples.iter().enumerate() {
        let spelling = sample.spellings[1];
        let name = format!("{spelling}-{index}");
        let version = format!("3.{}.0", spelling % 6);
        let config = json!({"storage": {"files": [spell(path, sample, spelling)]}});
        inputs.push(versioned(&name, &version, config));
    }

    render(&inputs).unwrap().rendered
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn spelling_order_and_grouping_do_not_matter(samples in samples()) {
        let together = render_as_one_config(&samples);
        let apart = render_as_a_config_each(&samples);
        prop_assert_eq!(together.name("worker"), apart.name("worker"));

        let stored = Rendered::parse(&together.to_bytes()).unwrap();
        prop_assert_eq!(&stored, &together);

        let exported = render(&[input("again", together.to_spec())]).unwrap().rendered;
        prop_assert_eq!(&exported, &together);
    }
}
