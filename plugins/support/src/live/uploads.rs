//! Files on their way to a service: a few at a time in the background, and again after a failure.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use roundpen_sdk::http::{Content, PendingResponse, Response};
use roundpen_sdk::prelude::*;

use super::Service;

const MAX_RUNNING: usize = 4;
/// A brief wait ends this many seconds after the last upload was started.
const BRIEF_WAIT: f64 = 1.0;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_PAUSE: f64 = 60.0;
/// How often a file may be refused after the last record, before it is left out.
const MAX_REFUSALS: u32 = 3;

/// The kind of record that a file comes from.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kind {
    Text,
    Image,
    Table,
    Artifact,
}

/// A file to upload.
#[derive(Clone, Serialize, Deserialize)]
pub struct Upload {
    /// Its record.
    pub at: At,
    /// The kind of that record.
    pub kind: Kind,
    /// The name that it has in the service's charts.
    pub name: String,
    /// Where it goes. A later file takes the place of one that waits for the same path.
    pub path: String,
    /// In bytes.
    pub size: u64,
    /// If `None`, the content is in a spool file in the tracker's folder.
    attachment: Option<Attachment>,
    #[serde(skip)]
    bytes: Vec<u8>,
    #[serde(skip)]
    refusals: u32,
}

impl Upload {
    /// The file of an image or artifact.
    pub fn of_attachment(at: At, kind: Kind, name: &str, path: String, file: Attachment) -> Self {
        Self { size: file.size, attachment: Some(file), ..Self::of_bytes(at, kind, name, path, "") }
    }

    /// A file that the tracker makes, at most one for a record.
    pub fn of_bytes(
        at: At,
        kind: Kind,
        name: &str,
        path: String,
        bytes: impl Into<Vec<u8>>,
    ) -> Self {
        let (name, bytes) = (name.into(), bytes.into());
        let size = bytes.len() as u64;
        Self { at, kind, name, path, size, attachment: None, bytes, refusals: 0 }
    }

    /// Its content, for a form.
    pub fn content(&self) -> Content {
        self.attachment.map_or_else(|| Content::File(self.spool_path()), Content::Attachment)
    }

    /// Makes it the body of `request`.
    pub fn set_body(&self, request: http::Request) -> http::Request {
        match self.attachment {
            Some(attachment) => request.attachment(attachment),
            None => request.file(&self.spool_path()),
        }
    }

    fn spool_path(&self) -> String {
        format!("uploads/{}", self.at.seq)
    }

    fn remove_spool_file(&self) -> Result {
        if self.attachment.is_some() { Ok(()) } else { files::remove(&self.spool_path()) }
    }
}

/// How long [`Queue::advance`] waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// For as long as uploads finish quickly. Slow ones go on in the background.
    Briefly,
    /// Until every file has had one more try, or the call's time is up.
    ForAll,
}

/// The files that the service lacks. A new instance tries them all afresh.
#[derive(Default, Deserialize)]
#[serde(from = "Vec<Upload>")]
pub struct Queue {
    untried: VecDeque<Upload>,
    running: Vec<(Upload, PendingResponse)>,
    /// Retried in turn, with one shared back-off that grows until an upload succeeds.
    failed: VecDeque<Upload>,
    pause: f64,
    retry_at: f64,
    /// When the pause that the service's `Retry-After` asked for ends.
    retry_after_ends: f64,
    last_error: Option<String>,
}

impl From<Vec<Upload>> for Queue {
    fn from(uploads: Vec<Upload>) -> Self {
        Self { untried: uploads.into(), ..Self::default() }
    }
}

impl Serialize for Queue {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.all().collect::<Vec<_>>().serialize(serializer)
    }
}

impl Queue {
    fn all(&self) -> impl Iterator<Item = &Upload> {
        let running = self.running.iter().map(|(upload, _)| upload);
        running.chain(&self.untried).chain(&self.failed)
    }

    pub fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    pub fn seqs(&self) -> BTreeSet<u64> {
        self.all().map(|upload| upload.at.seq).collect()
    }

    pub fn push(&mut self, mut upload: Upload) -> Result {
        if self.all().any(|queued| queued.path == upload.path && queued.at.seq >= upload.at.seq) {
            return Ok(());
        }
        self.retain(|queued| queued.path != upload.path)?;
        if upload.attachment.is_none() {
            files::replace(&upload.spool_path(), std::mem::take(&mut upload.bytes))?;
        }
        self.untried.push_back(upload);
        Ok(())
    }

    /// Drops the uploads that `keep` rejects, and cancels their requests.
    pub fn retain(&mut self, keep: impl Fn(&Upload) -> bool) -> Result {
        self.all().filter(|upload| !keep(upload)).try_for_each(Upload::remove_spool_file)?;
        self.untried.retain(&keep);
        self.running.retain(|(upload, _)| keep(upload));
        self.failed.retain(&keep);
        Ok(())
    }

    /// Fails with a [`Retry`] while files are left.
    pub fn require_empty(&mut self) -> Result {
        // The `Retry` passes the pause on to the host.
        let retry_after_ends = std::mem::take(&mut self.retry_after_ends);
        let Some(first) = self.all().next() else { return Ok(()) };
        let (count, path) = (self.all().count(), &first.path);
        let cause = self.last_error.as_deref().unwrap_or("the upload goes on");
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        let pause = Duration::try_from_secs_f64(retry_after_ends - system::now()).ok();
        Err(Retry::new(format!("cannot yet upload {path}{others}: {cause}")).after(pause).into())
    }

    /// Starts uploads and handles their responses. A failed upload is retried or left out, and is
    /// not returned as an error.
    pub fn advance(&mut self, service: &mut impl Service, wait: Wait) -> Result {
        let mut retries = self.failed.len();
        let mut wait_until = 0.0;
        loop {
            while self.running.len() < MAX_RUNNING
                && let Some(upload) = self.next(&mut retries, wait)
            {
                match service.upload(&upload) {
                    Ok(request) => self.running.push((upload, request.send_in_background())),
                    // The cause may be that the call's time is up.
                    Err(error) if Retry::of(&error).is_some() => {
                        return self.retry_later(upload, error);
                    }
                    Err(error) => leave_out(&upload, &error)?,
                }
                wait_until = system::now() + BRIEF_WAIT;
            }
            let may_wait = wait == Wait::ForAll || system::now() < wait_until;
            let began = system::now();
            if let Some((upload, answer)) = self.next_response(may_wait) {
                if !self.handle_response(service, upload, answer, wait)? {
                    return Ok(());
                }
            } else if !may_wait || system::now() - began < POLL_INTERVAL.as_secs_f64() * 0.9 {
                // Nothing runs, or the host has cut the wait short.
                return Ok(());
            }
        }
    }

    fn next(&mut self, retries: &mut usize, wait: Wait) -> Option<Upload> {
        let now = system::now();
        if now < self.retry_after_ends {
            return None;
        }
        self.untried.pop_front().or_else(|| {
            (*retries > 0 && (wait == Wait::ForAll || now >= self.retry_at)).then_some(())?;
            (*retries, self.retry_at) = (*retries - 1, now + self.pause);
            self.failed.pop_front()
        })
    }

    /// An upload that has ended. With `may_wait`, it waits up to `POLL_INTERVAL` for the smallest.
    fn next_response(&mut self, may_wait: bool) -> Option<(Upload, Result<Response>)> {
        self.running.sort_by_key(|(upload, _)| upload.size);
        let polls = (0..self.running.len()).map(|index| (index, Duration::ZERO));
        let (index, answer) = polls
            .chain(may_wait.then_some((0, POLL_INTERVAL)))
            .find_map(|(i, time)| Some((i, self.running.get(i)?.1.wait(time).transpose()?)))?;
        Some((self.running.remove(index).0, answer))
    }

    /// Handles the response to an upload, and returns whether to go on with others in this call.
    fn handle_response(
        &mut self,
        service: &mut impl Service,
        mut upload: Upload,
        answer: Result<Response>,
        wait: Wait,
    ) -> Result<bool> {
        // A server that is down or busy says nothing about this file.
        let is_refused =
            answer.as_ref().is_ok_and(|answer| !matches!(answer.status, 408 | 429 | 502..=504));
        let uploaded = answer.and_then(|answer| service.check_upload(answer));
        let has_arrived = uploaded.is_ok();
        upload.refusals += u32::from(!has_arrived && is_refused && wait == Wait::ForAll);
        match uploaded.and_then(|()| service.register_upload(&upload)) {
            Ok(()) => {
                (self.pause, self.retry_at) = (0.0, 0.0);
                upload.remove_spool_file()?;
            }
            Err(error) if Retry::of(&error).is_some() && upload.refusals < MAX_REFUSALS => {
                self.retry_later(upload, error)?;
                return Ok(!has_arrived);
            }
            Err(error) => leave_out(&upload, &error)?,
        }
        Ok(true)
    }

    fn retry_later(&mut self, upload: Upload, error: Error) -> Result {
        log::debug(format!("{} will be tried again: {error:#}", upload.path));
        self.pause = (self.pause * 2.0).clamp(1.0, MAX_PAUSE);
        self.retry_at = system::now() + self.pause;
        if let Some(asked) = Retry::of(&error).and_then(Retry::pause) {
            self.retry_after_ends = system::now() + asked.as_secs_f64().min(3600.0);
        }
        self.last_error = Some(format!("{error:#}"));
        self.failed.push_back(upload);
        Ok(())
    }
}

fn leave_out(upload: &Upload, error: &Error) -> Result {
    let cause = format!("{error:#}");
    let message = format!("{} is left out, and stays in the journal: {cause}", upload.path);
    // A missing grant would be named for every image.
    if cause.contains("is not granted") {
        log::WARN.once(format!("files are left out, and stay in the journal: {cause}"));
        log::debug(message);
    } else {
        log::warn(message);
    }
    upload.remove_spool_file()
}
