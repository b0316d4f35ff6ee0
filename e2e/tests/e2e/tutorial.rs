//! Runs the commands of the tutorial, and compares what they print with the page.

use anyhow::Result;
use laminate_e2e::{Lab, Run, tools};

/// Stands for any lines.
const MORE: &str = "…";

struct Step {
    command: String,
    shown: Vec<String>,
}

#[test]
fn each_command_prints_what_the_page_shows() -> Result<()> {
    let page = std::fs::read_to_string(tools::repository().join("docs/tutorial.md"))?;
    let steps = steps(&page);
    assert_eq!(steps.len(), page.matches("\n$ ").count());

    let lab = Lab::with_nodes(3)?;
    let enter = lab.exports()?;
    let directory = lab.sandbox.subdir("tutorial")?;

    for Step { command, shown } in steps {
        let script = format!("{enter}set -o pipefail\nexec 2>&1\n{command}");
        let mut shell = lab
            .plane
            .command("timeout", &["300", "bash", "-c", &script]);
        let printed = shell.current_dir(&directory).run()?;

        let lines: Vec<String> = printed.lines().map(steady).collect();
        assert!(is_match(&shown, &lines), "$ {command}\n{printed}");
    }
    Ok(())
}

fn steps(page: &str) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();

    for block in page.split("```console\n").skip(1) {
        for line in block.lines().take_while(|line| *line != "```") {
            if let Some(command) = line.strip_prefix("$ ") {
                steps.push(Step {
                    command: command.to_owned(),
                    shown: Vec::new(),
                });
                continue;
            }

            let step = steps.last_mut().unwrap();
            match line.strip_prefix("> ") {
                Some(more) => step.command += &format!("\n{more}"),
                None => step.shown.push(steady(line)),
            }
        }
    }

    steps
}

/// Without the digests, ages and column widths, which differ from run to run.
fn steady(line: &str) -> String {
    let varies = |word: &str| {
        let word = word.trim_matches(['(', ')', ';']);
        let is_digest = word.len() == 12 && word.chars().all(|c| c.is_ascii_hexdigit());
        let is_age = word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with(['s', 'm']);

        is_digest || is_age
    };

    let words = line.split_whitespace();
    let words: Vec<&str> = words
        .map(|word| if varies(word) { "_" } else { word })
        .collect();
    words.join(" ")
}

fn is_match(shown: &[String], printed: &[String]) -> bool {
    match shown.split_first() {
        None => printed.is_empty(),
        Some((first, rest)) if first == MORE => {
            (0..=printed.len()).any(|skipped| is_match(rest, &printed[skipped..]))
        }
        Some((first, rest)) => printed.first() == Some(first) && is_match(rest, &printed[1..]),
    }
}
