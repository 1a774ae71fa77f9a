//! The formats of its files.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use mischief::gzip::gzip;
use mischief::picker::{Row, summary};
use roundpen_sdk::prelude::*;

/// Whether a layout is one file that is written anew at each batch.
pub fn is_whole(layout: &str) -> bool {
    matches!(layout, "wide-csv" | "columns" | "summary" | "mean")
}

/// What `rows` add to each file.
pub fn pieces(layout: &str, rows: &[Row]) -> BTreeMap<String, Vec<u8>> {
    let mut pieces = BTreeMap::<String, Vec<u8>>::new();
    for Row { seq, step, name, value } in rows {
        let line = format!("{step}\t{name}\t{value}\n");
        let (path, bytes) = match layout {
            "jsonl" => {
                let row = json!({"seq": seq, "step": step, "name": name, "v": json_number(*value)});
                ("log.jsonl".into(), format!("{row}\n").into_bytes())
            }
            "markdown" => ("log.md".into(), format!("| {step} | {name} | {value:.4} |\n").into()),
            "by-metric" => {
                // A few files, so that 10,000 names stay cheap.
                let mut hasher = DefaultHasher::new();
                name.hash(&mut hasher);
                (format!("metric-{:x}.txt", hasher.finish() % 16), line.into())
            }
            "by-step" => (format!("step-{step:06}.txt"), format!("{name}={value:e}\n").into()),
            "binary" => {
                let numbers = [(*step as u32).to_be_bytes(), (*value as f32).to_be_bytes()];
                ("log.bin".into(), [&numbers.concat(), name.as_bytes(), &[0]].concat())
            }
            "gzip" => ("log.gz".into(), line.into()),
            "scrambled" => ("log.dat".into(), line.bytes().map(|byte| !byte).collect()),
            _ => ("log.txt".into(), line.into()),
        };
        pieces.entry(path).or_default().extend(bytes);
    }
    if let Some(bytes) = pieces.get_mut("log.gz") {
        *bytes = gzip(bytes);
    }
    pieces
}

/// The path and the content of a file with all `rows`.
pub fn whole(layout: &str, fault: &str, rows: &[Row]) -> (&'static str, String) {
    match layout {
        "wide-csv" => ("metrics.csv", wide_csv(fault, rows)),
        "columns" => {
            let mut columns = BTreeMap::<&str, (Vec<u64>, Vec<Value>)>::new();
            for row in rows {
                let (steps, values) = columns.entry(&row.name).or_default();
                steps.push(row.step);
                values.push(json_number(row.value));
            }
            ("metrics.json", format!("{:#}", json!(columns)))
        }
        "mean" => ("mean.txt", summary(rows)["train/loss"]["mean"].to_string()),
        _ => ("summary.json", summary(rows).to_string()),
    }
}

fn wide_csv(fault: &str, rows: &[Row]) -> String {
    let records: Vec<&[Row]> = rows.chunk_by(|a, b| a.seq == b.seq).collect();
    let named =
        if fault == "fixed-header" { records.first().copied().unwrap_or(rows) } else { rows };
    let names: BTreeSet<&str> = named.iter().map(|row| row.name.as_str()).collect();
    let mut text = format!("step,{}\n", Vec::from_iter(names.iter().copied()).join(","));
    for record in records {
        let values: BTreeMap<&str, f64> = record.iter().map(|r| (&*r.name, r.value)).collect();
        let cells: Vec<String> = match fault {
            "fixed-header" | "no-empty-cells" => values.values().map(f64::to_string).collect(),
            _ => {
                names.iter().map(|n| values.get(n).map_or(String::new(), f64::to_string)).collect()
            }
        };
        text += &format!("{},{}\n", record[0].step, cells.join(","));
    }
    text
}
