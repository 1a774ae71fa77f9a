//! The host's calls, in the shape of the generated bindings.

use super::host;

pub(super) fn slice(content: &[u8], offset: u64, length: u64) -> Vec<u8> {
    content.iter().skip(offset as usize).take(length as usize).copied().collect()
}

pub mod events {
    pub use crate::fake::event::Delivered as Event;
}

pub mod log {
    use super::host;
    use crate::bindings::roundpen::plugin::log::{Audience, Level};

    pub fn emit(level: Level, _: Audience, message: &str) {
        let level = ["error", "warn", "info", "debug", "trace"][level as usize];
        println!("{level}: {message}");
        host(|host| host.lines.push((level, message.into())));
    }

    pub fn emit_once(level: Level, audience: Audience, message: &str) {
        emit_on_change(level, audience, &format!("\0{message}"), message);
    }

    pub fn emit_on_change(level: Level, audience: Audience, key: &str, message: &str) {
        if host(|host| host.last_lines.insert(key.into(), message.into())).as_deref()
            != Some(message)
        {
            emit(level, audience, message);
        }
    }
}

pub mod system {
    use std::hash::{DefaultHasher, Hasher};

    use super::host;

    /// The clock moves only when the plugin sleeps.
    pub fn now() -> f64 {
        host(|host| 1.8e9 + host.clock)
    }

    pub fn sleep(seconds: f64) {
        host(|host| host.clock += seconds);
    }

    pub fn random_bits() -> u64 {
        host(|host| {
            let mut hasher = DefaultHasher::new();
            hasher.write_u64(host.random);
            host.random += 1;
            hasher.finish()
        })
    }

    pub fn variable(name: &str) -> Result<Option<String>, String> {
        let value = host(|host| host.variables.get(name).cloned());
        value.map(Some).ok_or_else(|| format!("add grant = {{ env = [\"{name}\"] }}"))
    }

    pub fn check_grant(kind: &str, target: &str) -> Result<(), String> {
        let origin = super::http::origin(target);
        match kind {
            "http" if host(|host| host.servers.contains_key(origin)) => Ok(()),
            "http" => Err(format!("add grant = {{ http = [\"{origin}\"] }}")),
            "env" => variable(target).map(drop),
            "tensors" if host(|host| host.tensors) => Ok(()),
            "checkpoints" if host(|host| host.checkpoints) => Ok(()),
            _ => Err(format!("add grant = {{ {kind} = true }}")),
        }
    }
}

pub mod files {
    use std::collections::{BTreeMap, BTreeSet};

    use super::{host, slice};

    fn at<T>(
        path: &str,
        call: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> Option<T>,
    ) -> Result<T, String> {
        if path.starts_with('/') || path.split('/').any(|part| part == "..") {
            return Err(format!("the path \"{path}\" leaves the plugin's folder"));
        }
        host(|host| call(&mut host.files)).ok_or_else(|| format!("no file \"{path}\""))
    }

    fn inside<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
        match folder.trim_end_matches('/') {
            "" => Some(path),
            folder => path.strip_prefix(folder)?.strip_prefix('/'),
        }
    }

    pub fn read(path: &str, offset: u64, length: u64) -> Result<Vec<u8>, String> {
        at(path, |files| Some(slice(files.get(path)?, offset, length)))
    }

    pub fn append(path: &str, content: &[u8]) -> Result<(), String> {
        at(path, |files| {
            files.entry(path.into()).or_default().extend(content);
            Some(())
        })
    }

    pub fn replace(path: &str, content: &[u8]) -> Result<(), String> {
        at(path, |files| Some(files.insert(path.into(), content.into()))).map(drop)
    }

    pub fn truncate(path: &str, length: u64) -> Result<(), String> {
        at(path, |files| {
            files.entry(path.into()).and_modify(|content| content.truncate(length as usize));
            Some(())
        })
    }

    pub fn rename(source: &str, target: &str) -> Result<(), String> {
        replace(target, &at(source, |files| files.remove(source))?)
    }

    pub fn remove(path: &str) -> Result<(), String> {
        at(path, |files| {
            files.retain(|file, _| file != path && inside(path, file).is_none());
            Some(())
        })
    }

    pub fn list_folder(path: &str) -> Result<Vec<String>, String> {
        at(path, |files| {
            let names =
                files.keys().filter_map(|file| inside(path, file)?.split_inclusive('/').next());
            Some(names.collect::<BTreeSet<_>>().into_iter().map(String::from).collect())
        })
    }

    pub fn size(path: &str) -> Result<Option<u64>, String> {
        at(path, |files| Some(files.get(path).map(|content| content.len() as u64)))
    }
}

pub mod journal {
    use super::{host, slice};

    pub fn read_attachment(seq: u64, offset: u64, length: u64) -> Result<Vec<u8>, String> {
        let part = host(|host| Some(slice(host.attachments.get(seq as usize)?, offset, length)));
        part.ok_or_else(|| "no such attachment".into())
    }

    pub fn request_replay() -> Option<u64> {
        host(|host| {
            host.wants_replay |= host.newest_seq.is_some();
            host.newest_seq
        })
    }

    pub fn set_heartbeat(seconds: f64) {
        host(|host| host.heartbeat = seconds);
    }
}

pub mod http {
    use std::cell::RefCell;

    use super::host;
    use crate::bindings::roundpen::plugin::http::{HttpError, Response};
    use crate::fake::Sent;

    pub struct Request {
        head: RefCell<Sent>,
        body: RefCell<Result<Vec<u8>, String>>,
    }

    impl Request {
        pub fn new(method: &str, url: &str) -> Self {
            let head = Sent { method: method.into(), url: url.into(), ..Sent::default() };
            Self { head: head.into(), body: Ok(Vec::new()).into() }
        }

        pub fn header(&self, name: &str, value: &str) {
            self.head.borrow_mut().headers.insert(name.to_lowercase(), value.into());
        }

        pub fn body(&self, content: &[u8]) {
            *self.body.borrow_mut() = Ok(content.into());
        }

        pub fn body_from_attachment(&self, seq: u64) {
            *self.body.borrow_mut() = super::journal::read_attachment(seq, 0, u64::MAX);
        }

        pub fn body_from_file(&self, path: &str) {
            *self.body.borrow_mut() = super::files::read(path, 0, u64::MAX);
        }

        pub fn append_bytes(&self, content: &[u8]) {
            self.append(Ok(content.into()));
        }

        pub fn append_attachment(&self, seq: u64) {
            self.append(super::journal::read_attachment(seq, 0, u64::MAX));
        }

        pub fn append_file(&self, path: &str) {
            self.append(super::files::read(path, 0, u64::MAX));
        }

        fn append(&self, part: Result<Vec<u8>, String>) {
            let body = self.body.replace(Ok(Vec::new()));
            *self.body.borrow_mut() = body.and_then(|body| Ok([body, part?].concat()));
        }

        pub fn timeout(&self, _: f64) {}
    }

    /// Is answered at once.
    pub struct PendingResponse(Result<Response, HttpError>);

    impl PendingResponse {
        pub fn wait(&self, _: f64) -> Option<Result<Response, HttpError>> {
            Some(self.0.clone())
        }
    }

    pub fn send_in_background(request: Request) -> PendingResponse {
        PendingResponse(send(request))
    }

    pub fn origin(url: &str) -> &str {
        url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
    }

    pub fn send(request: Request) -> Result<Response, HttpError> {
        let failure = |kind: &str, message| HttpError { kind: kind.into(), message };
        let body = request.body.into_inner().map_err(|cause| failure("invalid", cause))?;
        let sent = Sent { body, ..request.head.into_inner() };
        super::system::check_grant("http", &sent.url).map_err(|cause| failure("denied", cause))?;

        // The server leaves the host while it answers, so that it may call the host itself.
        let origin = origin(&sent.url).to_owned();
        let mut server = host(|host| host.servers.remove_entry(&origin));
        let answer = server.as_mut().and_then(|(_, server)| server(&sent));
        host(|host| {
            host.servers.extend(server);
            host.sent.push(sent);
        });
        let answer = answer.ok_or_else(|| failure("unreachable", format!("{origin} is down")))?;
        Ok(Response { status: answer.status, headers: answer.headers, body: answer.body })
    }
}

pub mod trackers {
    use super::host;
    use crate::fake::{attach, run};
    use crate::record::{Artifact, Body, Histogram, Image, Table, Text};

    type Done = Result<(), String>;

    pub struct TrackerHandle;

    pub fn all_trackers() -> Result<TrackerHandle, String> {
        Ok(TrackerHandle)
    }

    impl TrackerHandle {
        fn log(&self, is_valid: bool, body: Body) -> Done {
            if !is_valid {
                return Err(format!("this record is malformed: {body:?}"));
            }
            if self.is_active() {
                host(|host| host.tracked.push(body));
            }
            Ok(())
        }

        pub fn named(&self, name: &str) -> Result<Self, String> {
            (name == "csv").then_some(Self).ok_or(format!("no tracker \"{name}\"; known: csv"))
        }

        pub fn names(&self) -> Vec<String> {
            vec!["csv".into()]
        }

        pub fn is_active(&self) -> bool {
            run().rank == 0
        }

        pub fn run_id(&self) -> String {
            run().id
        }

        pub fn run_folder(&self) -> String {
            run().folder
        }

        pub fn log_scalars(&self, values: &[(String, f64)]) -> Done {
            self.log(true, Body::Scalars(values.into()))
        }

        pub fn log_config(&self, values: &str) -> Done {
            self.log(true, Body::Config(serde_json::from_str(values).map_err(|e| e.to_string())?))
        }

        pub fn log_text(&self, name: &str, text: &str) -> Done {
            self.log(true, Body::Text(Text { name: name.into(), text: text.into() }))
        }

        pub fn log_image(
            &self,
            name: &str,
            width: u32,
            height: u32,
            channels: u8,
            pixels: &[u8],
        ) -> Done {
            let is_valid = matches!(channels, 1 | 3 | 4)
                && pixels.len() == width as usize * height as usize * usize::from(channels);
            let image = Image { name: name.into(), width, height, channels, png: attach(pixels) };
            self.log(is_valid, Body::Image(image))
        }

        pub fn log_histogram(
            &self,
            name: &str,
            edges: &[f64],
            counts: &[u64],
            sum: f64,
            sum_of_squares: f64,
        ) -> Done {
            let is_valid = !counts.is_empty()
                && edges.len() == counts.len() + 1
                && edges.is_sorted()
                && edges.iter().chain([&sum, &sum_of_squares]).all(|value| value.is_finite());
            let (name, edges, counts) = (name.into(), edges.into(), counts.into());
            self.log(
                is_valid,
                Body::Histogram(Histogram { name, edges, counts, sum, sum_of_squares }),
            )
        }

        pub fn log_table(&self, name: &str, columns: &[String], rows: &str) -> Done {
            let rows: Vec<Vec<_>> = serde_json::from_str(rows).map_err(|e| e.to_string())?;
            let is_valid = rows.iter().all(|row| row.len() == columns.len());
            self.log(
                is_valid,
                Body::Table(Table { name: name.into(), columns: columns.into(), rows }),
            )
        }

        pub fn log_artifact(&self, name: &str, content: &[u8]) -> Done {
            self.log(true, Body::Artifact(Artifact { name: name.into(), file: attach(content) }))
        }

        pub fn log_artifact_file(&self, name: &str, path: &str) -> Done {
            self.log_artifact(name, &super::files::read(path, 0, u64::MAX)?)
        }
    }
}
