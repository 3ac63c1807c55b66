//! The samples in `tests/formats`.

use serde_json::Value as Json;

pub fn samples(format: u32, name: &str) -> Vec<Json> {
    let lines = std::fs::read_to_string(format!("tests/formats/{format}/{name}.jsonl")).unwrap();
    let samples: Vec<_> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!samples.is_empty());
    samples
}
