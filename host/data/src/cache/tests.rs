use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tempfile::TempDir;

use super::*;

/// The size of each entry's part, beside which its blocks of bookkeeping are small.
const PART: usize = 1 << 20;

/// A cache that counts the entries made. Each is a part full of one byte.
struct Cache {
    folder: TempDir,
    made: AtomicUsize,
}

impl Cache {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), made: AtomicUsize::new(0) }
    }

    fn open(&self, byte: u8) -> Entry<(), 1> {
        let entry = get_in(Some(self.folder.path()), &key(byte), |[part]| {
            self.made.fetch_add(1, Ordering::Relaxed);
            Ok(part.write_all(&vec![byte; PART])?)
        });
        let entry = entry.unwrap();
        assert!(*entry.parts[0] == *vec![byte; PART]);
        entry
    }

    fn path(&self, byte: u8, suffix: &str) -> PathBuf {
        self.folder.path().join(key(byte).0 + suffix)
    }

    /// Leaves room for `entries`, and gives those of the first ten bytes that remain.
    fn trim(&self, entries: usize) -> Vec<u8> {
        SizeLimit((entries * (PART + PART / 8)) as u64).enforce(self.folder.path());
        (0..10).filter(|&byte| self.path(byte, "").exists()).collect()
    }
}

fn key(byte: u8) -> Key {
    Key::new("test", &[&[byte]], &()).unwrap()
}

#[test]
fn those_who_ask_together_share_one_entry() {
    let cache = Cache::new();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| cache.open(0));
        }
    });
    cache.open(1);
    assert_eq!(cache.made.into_inner(), 2);
    assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 2);
}

#[test]
fn a_truncated_entry_is_made_again_and_old_drafts_go() {
    let cache = Cache::new();
    cache.open(0);
    fs::write(cache.path(0, "/0"), b"ro").unwrap();
    fs::create_dir(cache.path(0, ".draft1")).unwrap();
    cache.open(0);
    cache.open(0);
    assert!(!cache.path(0, ".draft1").exists());
    assert_eq!(cache.made.into_inner(), 2);
}

#[test]
fn an_entry_that_is_damaged_at_its_full_size_is_made_again() {
    let cache = Cache::new();
    cache.open(7);
    let mut one_bit_off = vec![7; PART];
    one_bit_off[PART / 2] = 6;
    for damaged in [vec![0; PART], one_bit_off] {
        fs::write(cache.path(7, "/0"), damaged).unwrap();
        cache.open(7);
        cache.open(7);
    }
    assert_eq!(cache.made.into_inner(), 3);
}

#[test]
fn a_folder_that_cannot_be_made_only_costs_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let make = |[part]: &mut [Part; 1]| Ok(part.write_all(b"rows")?);
    let entry = get_in(Some(&file.path().join("cache")), &key(0), make).unwrap();
    assert_eq!(&*entry.parts[0], b"rows");
}

#[test]
fn what_was_opened_longest_ago_goes_first_unless_it_is_in_use() {
    let cache = Cache::new();
    let mut entries: Vec<_> = (0..5).map(|byte| cache.open(byte)).collect();
    for (entry, second) in entries.iter().zip(0..) {
        entry.manifest.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(second)).unwrap();
    }
    entries.truncate(1);
    cache.open(1);
    assert_eq!(cache.trim(5), [0, 1, 2, 3, 4]);
    assert_eq!(cache.trim(4), [0, 1, 3, 4]);
    assert_eq!(cache.trim(2), [0, 1]);
    assert_eq!(cache.trim(0), [0]);
    drop(entries);
    cache.trim(0);
    assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 0);
}

#[test]
fn remains_go_but_neither_work_in_progress_nor_a_users_files() {
    let cache = Cache::new();
    let _maker = EntryLock::wait(cache.folder.path(), &key(0).0).unwrap();
    let users = ["train", "photos-v2-2026"].map(|name| cache.folder.path().join(name));
    let kept = [&users[..], &[cache.path(0, ".draft1"), cache.path(1, ".backup")]].concat();
    let gone = [cache.path(1, ".draft1"), cache.path(2, "")];
    kept.iter().chain(&gone).for_each(|folder| fs::create_dir(folder).unwrap());
    fs::write(cache.path(2, "/0"), b"rows").unwrap();
    fs::write(cache.path(3, ".lock"), b"").unwrap();
    cache.trim(0);
    assert!(kept.iter().all(|path| path.exists()) && cache.path(0, ".lock").exists());
    assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), kept.len() + 1);
}

#[test]
fn an_open_entry_stays_while_others_make_and_remove() {
    let cache = &Cache::new();
    std::thread::scope(|scope| {
        for thread in 0..6 {
            scope.spawn(move || {
                for round in 0..30 {
                    let byte = (thread + round) % 3;
                    let entry = cache.open(byte);
                    assert!(cache.trim(0).contains(&byte));
                    assert!(is_at(&entry.manifest, &cache.path(byte, "").join(MANIFEST)));
                }
            });
        }
    });
}
