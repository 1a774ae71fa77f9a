use roundpen_sdk::fake::FakeTracker;

use super::*;

/// `metrics.csv` without its epoch and time.
fn sheet() -> Vec<String> {
    let cut = |row: &str| {
        let cells: Vec<&str> = row.split(',').collect();
        [&cells[..1], &cells[3..]].concat().join(",")
    };
    files::read_text("metrics.csv").unwrap().lines().map(cut).collect()
}

fn start() -> FakeTracker<Csv> {
    FakeTracker::start(json!({})).unwrap()
}

#[test]
fn a_step_is_one_row_and_columns_may_come_late() {
    let mut csv = start();
    csv.scalars(1, &[("a", 0.5)]).unwrap();
    csv.scalars(2, &[("a", f64::NAN)]).unwrap();
    csv.restart().unwrap();
    csv.scalars(2, &[("b", -1e-7), ("step", 3.0)]).unwrap();
    csv.scalars(3, &[("b", 1.0)]).unwrap();
    csv.scalars(3, &[("a", 2.0)]).unwrap();
    assert_eq!(sheet(), ["step,a,b,step_2", "1,0.5,,", "2,NaN,-1e-7,3.0", "3,2.0,1.0,"]);
}

#[test]
fn a_rewind_takes_back_part_of_a_row_whenever_the_tracker_crashes() {
    let mut csv = start();
    csv.scalars(1, &[("a", 1.0), ("b", 1.0)]).unwrap();
    let kept_seq = csv.seq();
    csv.scalars(1, &[("b", 9.0)]).unwrap();
    csv.scalars(2, &[("a", 9.0)]).unwrap();
    csv.write(2, [Body::Finish(Status::Failed)]).unwrap();
    let saved = csv.save().unwrap();
    for _ in 0..2 {
        csv.restart_from(&saved).unwrap();
        assert_eq!(sheet(), ["step,a,b", "1,1.0,9.0", "2,9.0,"]);
        csv.write(1, [Body::Rewind { kept_seq }]).unwrap();
        csv.scalars(2, &[("c", 2.0)]).unwrap();
        assert_eq!(sheet(), ["step,a,b,c", "1,1.0,1.0,", "2,,,2.0"]);
        assert!(files::read_text("run.csv").unwrap().ends_with(",running\n"));
    }
}

#[test]
fn a_long_sheet_gains_a_column_in_place_and_during_a_replay() {
    let mut csv = start();
    let steps = 1..=60_000;
    steps.clone().for_each(|step| csv.scalars(step, &[("a", 0.5)]).unwrap());
    csv.scalars(60_001, &[("b", 1.0)]).unwrap();
    let rows = steps.map(|step| format!("{step},0.5,"));
    let expected: Vec<_> =
        ["step,a,b".into()].into_iter().chain(rows).chain(["60001,,1.0".into()]).collect();
    assert_eq!(sheet(), expected);
    files::remove("metrics.csv").unwrap();
    csv.restart().unwrap();
    assert_eq!(sheet(), expected);
}

#[test]
fn a_deleted_sheet_comes_back() {
    let mut csv = start();
    csv.scalars(1, &[("a", 1.0)]).unwrap();
    files::remove("metrics.csv").unwrap();
    csv.restart().unwrap();
    assert_eq!(sheet(), ["step,a", "1,1.0"]);
}

#[test]
fn formulas_stay_text_and_negative_numbers_stay_numbers() {
    let cells =
        [json!("=1+1"), json!(" @x"), json!("-a,\"b\""), json!(-2), json!("a;=1"), json!(null)];
    assert_eq!(line(cells.iter().map(value_cell)), "'=1+1,' @x,\"'-a,\"\"b\"\"\",-2,\"a;=1\",\n");
}

#[test]
fn names_that_would_give_one_header_stay_apart_inside_their_quotes() {
    start().scalars(1, &[("=a,b", 1.0), ("'=a,b", 2.0)]).unwrap();
    let header = "step,epoch,time,\"'=a,b\",\"'=a,b_2\"\n";
    assert!(files::read_text("metrics.csv").unwrap().starts_with(header));
}

#[test]
fn rows_that_the_journal_has_lost_come_from_the_old_sheet() {
    let names = ["a", "=b,\"c\"", "step"];
    let values = |step: u64| names.map(|name| (name, step as f64 / 3.0));
    let mut whole = start();
    (1..=5).for_each(|step| whole.scalars(step, &values(step)).unwrap());
    let (old, expected) = (files::read_text("metrics.csv").unwrap(), sheet()[..5].to_vec());

    let mut csv = start();
    csv.scalars(1, &values(1)[..1]).unwrap();
    csv.write(4, [Body::Other { kind: GAP.into(), details: json!({}) }]).unwrap();
    files::replace("metrics.csv", old).unwrap();
    for _ in 0..2 {
        files::remove(".last-seq").unwrap();
        csv.restart().unwrap();
        assert_eq!(sheet(), expected);
    }
}
