use std::fs;
use std::io::Write;
use std::process::Command;

use proptest::prelude::*;
use tempfile::tempdir;

use super::{LONG, journal, log_steps, outline, read, run};
use crate::run::Status;
use crate::tracking::reader::Reader;
use crate::tracking::{Body, Mark, Tracking, finish_abandoned, journal_path, run_id};

fn open(out: &std::path::Path, from: Mark) -> Tracking {
    Tracking::open(out, &run(0), Vec::new(), from).unwrap()
}

fn append_raw(out: &std::path::Path, bytes: &[u8]) {
    let mut file = fs::File::options().append(true).open(journal_path(out, 0)).unwrap();
    file.write_all(bytes).unwrap();
}

#[test]
fn resume_cuts_by_seq_and_keeps_the_rest_in_a_side_file() {
    let out = tempdir().unwrap();
    let first = open(out.path(), Mark::default());
    log_steps(&first, [1, 2]);
    let checkpoint = first.mark();
    log_steps(&first, [2]);
    first.finish(Status::Finished, LONG).unwrap();

    log_steps(&open(out.path(), checkpoint), [3]);
    assert_eq!(journal(out.path()), "1:start@0 2:scalars@1 3:scalars@2 6:rewind@2 7:scalars@3");
    assert_eq!(read(&journal_path(out.path(), 0))[3].body, Body::Rewind { kept_seq: 3 });
    let side = read(&out.path().join("journal.cut-00000006.jsonl"));
    assert_eq!(outline(&side), "4:scalars@2 5:finish@2");

    open(out.path(), Mark::default());
    assert_eq!(journal(out.path()), "1:start@0 8:rewind@0");
    assert_eq!(run_id(out.path()).unwrap(), Some(run(0).id));
}

#[test]
fn a_mark_by_step_keeps_all_of_that_step() {
    let out = tempdir().unwrap();
    log_steps(&open(out.path(), Mark::default()), [1, 1, 2]);
    open(out.path(), Mark { seq: 0, step: 1, epoch: 0 }.by_step());
    assert_eq!(journal(out.path()), "1:start@0 2:scalars@1 3:scalars@1 5:rewind@1");
}

#[test]
fn a_journal_that_is_gone_goes_on_from_the_checkpoints_seq() {
    let out = tempdir().unwrap();
    let checkpoint = Mark { seq: 40, step: 9, epoch: 1 };
    log_steps(&open(out.path(), checkpoint), [9, 10]);
    open(out.path(), checkpoint);
    assert_eq!(journal(out.path()), "1:start@0 40:gap@9 44:rewind@9");
}

#[test]
fn lost_records_become_a_gap_and_are_not_made_void() {
    let (half, spoilt): (&[usize], &[usize]) = (&[0, 1], &[0, 1, 9, 3, 4, 5]);
    for (lines, expected) in [
        (half, "1:start@0 2:scalars@1 5:gap@4"),
        (spoilt, "1:start@0 2:scalars@1 3:gap@3 4:scalars@3 5:scalars@4"),
    ] {
        let out = tempdir().unwrap();
        let first = open(out.path(), Mark::default());
        log_steps(&first, 1..=4);
        let (checkpoint, path) = (first.mark(), journal_path(out.path(), 0));
        log_steps(&first, [5]);
        let text = fs::read_to_string(&path).unwrap();
        let line = |&number: &usize| text.split_inclusive('\n').nth(number).unwrap_or("\0\0\n");
        let damaged: String = lines.iter().map(line).collect();
        fs::write(&path, &damaged).unwrap();
        for _ in 0..2 {
            open(out.path(), checkpoint);
            let mut records = read(&path);
            assert_eq!(records.pop().unwrap().body, Body::Rewind { kept_seq: 5 });
            assert_eq!(outline(&records), expected);
        }
        let copies = out.path().join("earlier");
        assert_eq!(fs::read_to_string(copies.join("1-history/journal.jsonl")).unwrap(), damaged);
        assert!(!copies.join("2-history").exists());
    }
}

#[test]
fn a_kill_at_any_byte_leaves_a_journal_that_resumes() {
    let out = tempdir().unwrap();
    let first = open(out.path(), Mark::default());
    log_steps(&first, [1]);
    let (checkpoint, path) = (first.mark(), journal_path(out.path(), 0));
    let saved = fs::read(&path).unwrap().len();
    log_steps(&first, [2]);
    let whole = fs::read(&path).unwrap();
    for length in saved..=whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        open(out.path(), checkpoint);
        let rewind = if length == whole.len() { 4 } else { 3 };
        assert_eq!(journal(out.path()), format!("1:start@0 2:scalars@1 {rewind}:rewind@1"));
    }
}

#[test]
fn an_abandoned_journal_loses_its_torn_line_and_fails_once() {
    let out = tempdir().unwrap();
    log_steps(&open(out.path(), Mark::default()), [1]);
    append_raw(out.path(), br#"{"seq":3,"kind":"sca"#);
    for _ in 0..2 {
        let (mark, _) = finish_abandoned(out.path(), &run(0), Vec::new(), LONG).unwrap();
        assert_eq!(mark.step, 1);
        assert_eq!(journal(out.path()), "1:start@0 2:scalars@1 3:finish@1");
    }
}

#[test]
fn a_newer_format_and_a_foreign_file_are_refused() {
    let out = tempdir().unwrap();
    for (line, words) in [("{\"format\":2}\n", "Upgrade roundpen"), ("hello\n", "line 1")] {
        fs::write(journal_path(out.path(), 0), line).unwrap();
        let error = Tracking::open(out.path(), &run(0), Vec::new(), Mark::default()).err().unwrap();
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(fs::read_to_string(journal_path(out.path(), 0)).unwrap(), line);
    }
}

#[test]
fn equal_media_are_stored_once() {
    let out = tempdir().unwrap();
    let tracking = open(out.path(), Mark::default());
    for name in ["a/one.txt", "two.txt"] {
        tracking.handle().log_artifact(name, &mut &b"same"[..]).unwrap();
    }
    tracking.syncer()().unwrap();
    let Body::Artifact(artifact) = read(&journal_path(out.path(), 0)).remove(2).body else {
        panic!("no artifact");
    };
    assert_eq!(fs::read(out.path().join(artifact.file)).unwrap(), b"same");
    assert_eq!(fs::read_dir(out.path().join("media")).unwrap().count(), 1);
}

/// A limit on file sizes binds a whole process, so the test runs itself again under one.
#[test]
fn a_full_disk_is_an_error_and_leaves_whole_lines() {
    const LIMITED: &str = "ROUNDPEN_TEST_FILE_LIMIT";
    if std::env::var_os(LIMITED).is_none() {
        let child = Command::new("bash")
            .args([
                "-c",
                r#"trap "" XFSZ; ulimit -f 4; exec "$0" a_full_disk_is_an_error_and_leaves"#,
            ])
            .arg(std::env::current_exe().unwrap())
            .env(LIMITED, "1")
            .output()
            .unwrap();
        let output = String::from_utf8_lossy(&child.stdout);
        assert!(child.status.success() && output.contains("1 passed"), "{output}");
        return;
    }
    let out = tempdir().unwrap();
    let tracking = open(out.path(), Mark::default());
    let error = tracking.handle().log_text("long", &"x".repeat(5000)).unwrap_err();
    assert!(error.to_string().contains("journal.jsonl"), "{error}");
    log_steps(&tracking, [1]);
    assert_eq!(journal(out.path()), "1:start@0 2:scalars@1");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_search_finds_each_record_among_damaged_lines(
        lines in prop::collection::vec((any::<bool>(), 0..200usize), 0..30),
        after in 0..32u64,
    ) {
        let out = tempdir().unwrap();
        let (mut text, mut expected) = (String::new(), Vec::new());
        for (seq, (damaged, length)) in (1..).zip(lines) {
            let filler = "x".repeat(length);
            if damaged {
                text += &format!("{filler}\n");
                continue;
            }
            text += &format!(
                r#"{{"seq":{seq},"kind":"text","name":"a","text":"{filler}","step":0,"epoch":0,"time":0}}"#
            );
            text += "\n";
            expected.extend((seq > after).then_some(seq));
        }
        let path = journal_path(out.path(), 0);
        fs::write(&path, text + "{\"seq\":99").unwrap();
        let (mut found, mut position) = (Vec::new(), after);
        loop {
            let batch = Reader::open(&path).unwrap().batch_after(position, 3).unwrap();
            found.extend(batch.records.iter().map(|record| record.seq));
            let Some(seq) = batch.last_seq else { break };
            position = seq;
        }
        prop_assert_eq!(found, expected);
    }
}

/// A line of a journal that has been through an editor or a bad disk.
fn any_line() -> impl Strategy<Value = Vec<u8>> {
    let number = || prop_oneof![8 => 0..12u64, 1 => Just(u64::MAX), 1 => Just(1 << 52)];
    let kinds = prop::sample::select(vec!["scalars", "rewind", "gap", "finish", "start", "new"]);
    let record = (number(), kinds, number(), number()).prop_map(|(seq, kind, step, kept)| {
        let rest = r#""values":{"a":1},"status":"failed","epoch":0,"time":0"#;
        format!(
            "{{\"seq\":{seq},\"kind\":\"{kind}\",\"step\":{step},\"kept_seq\":{kept},{rest}}}\n"
        )
    });
    let spoil = |(line, place, byte): (String, usize, Option<u8>)| {
        let mut line = line.into_bytes();
        match byte {
            _ if place >= line.len() => {}
            Some(byte) => line[place] = byte,
            None => line.truncate(place),
        }
        line
    };
    (record, 0..400usize, any::<Option<u8>>()).prop_map(spoil)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_journal_is_read_to_its_end_and_is_in_order_after_a_resume(
        lines in prop::collection::vec(any_line(), 0..14),
        (seq, step) in (0..12u64, 0..12u64),
    ) {
        let out = tempfile::tempdir_in("/dev/shm").or_else(|_| tempdir()).unwrap();
        open(out.path(), Mark::default());
        append_raw(out.path(), &lines.concat());
        let (path, mut position) = (journal_path(out.path(), 0), 0);
        while let Some(next) = Reader::open(&path).unwrap().batch_after(position, 3).unwrap().last_seq {
            prop_assert!(next > position);
            position = next;
        }

        log_steps(&open(out.path(), Mark { seq, step, epoch: 0 }), [step + 1]);
        let (mut reader, mut heads) = (Reader::open(&path).unwrap(), Vec::new());
        while let Some(head) = reader.next_head().unwrap() {
            heads.push((head.seq, head.step));
        }
        prop_assert!(heads.is_sorted_by(|a, b| a.0 < b.0), "{:?}", heads);
        prop_assert_eq!(heads.last().unwrap().1, step + 1);
    }
}
