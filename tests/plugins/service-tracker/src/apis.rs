//! The shapes of its requests.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use mischief::gzip::gzip;
use mischief::picker::Row;
use roundpen_sdk::prelude::*;

/// Whether the service keeps earlier values, and so must hear of a rewind.
pub fn keeps_history(api: &str) -> bool {
    !matches!(api, "latest" | "summary" | "notice" | "chat")
}

/// The requests that carry `rows` to the run at `address`, which has `offset` rows so far.
pub fn requests(api: &str, address: &str, offset: usize, rows: &[Row]) -> Vec<http::Request> {
    let (Some(first), Some(last)) = (rows.first(), rows.last()) else { return Vec::new() };
    let post = || http::post(&format!("{address}/rows"));
    let bare = |row: &Row| json!({"step": row.step, "name": row.name, "v": json_number(row.value)});
    let with = |key: &str, id: &dyn Fn(&Row) -> Value| -> Value {
        let marked = rows.iter().map(|row| {
            let mut item = bare(row);
            item[key] = id(row);
            item
        });
        marked.collect()
    };
    let (all_bare, with_seq) =
        (rows.iter().map(bare).collect(), with("seq", &|row| row.seq.into()));
    let records = rows.chunk_by(|a, b| a.seq == b.seq);
    let listed = |record: &[Row]| record.iter().map(bare).collect::<Value>();
    let gzipped = |body: &Value| {
        post().header("Content-Encoding", "gzip").body(gzip(body.to_string().as_bytes()))
    };
    vec![match api {
        "anonymous" => post().json(&all_bare),
        "gzip" => gzipped(&with_seq),
        "anonymous-gzip" => gzipped(&all_bare),
        "offsets" => post().json(&json!({ "offset": offset, "rows": all_bare })),
        "hashed-ids" => post().json(&with("id", &|row| format!("{:x}", hash(row.seq)).into())),
        "random-ids" => {
            post().json(&with("id", &|_| format!("{:x}", system::random_bits()).into()))
        }
        "key-for-each-batch" => {
            let key = format!("{}-{}", first.seq, last.seq);
            post().header("Idempotency-Key", &key).json(&all_bare)
        }
        "key-of-first-record" => {
            post().header("Idempotency-Key", &first.seq.to_string()).json(&all_bare)
        }
        "key-for-each-record" => {
            let keyed = |own: &[Row]| post().header("Idempotency-Key", &own[0].seq.to_string());
            return records.map(|record| keyed(record).json(&listed(record))).collect();
        }
        "put" => {
            let put = |record: &[Row]| http::put(&format!("{address}/records/{}", record[0].seq));
            return records.map(|record| put(record).json(&listed(record))).collect();
        }
        "form" => {
            let field =
                |r: &Row| http::encode(&format!("{}:{}:{}:{}", r.seq, r.step, r.name, r.value));
            let fields: Vec<String> = rows.iter().map(|row| format!("p={}", field(row))).collect();
            post()
                .header("Content-Type", "application/x-www-form-urlencoded")
                .body(fields.join("&"))
        }
        "binary" => {
            let numbers =
                |r: &Row| [r.seq, r.step, r.value.to_bits()].map(u64::to_le_bytes).concat();
            let bytes = rows.iter().flat_map(|row| [numbers(row), row.name.clone().into()]);
            post().body(bytes.flatten().collect::<Vec<u8>>())
        }
        "latest" => {
            let latest = rows.iter().map(|row| (&row.name, json_number(row.value)));
            post().json(&json!({"step": last.step, "values": latest.collect::<BTreeMap<_, _>>()}))
        }
        "chat" => {
            let line = |row: &Row| format!("{} is {:.3} at step {}", row.name, row.value, row.step);
            post().json(&json!({ "text": rows.iter().map(line).collect::<Vec<_>>().join("\n") }))
        }
        "notice" => return Vec::new(),
        _ => post().json(&with_seq),
    }]
}

fn hash(seq: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    seq.hash(&mut hasher);
    hasher.finish()
}
