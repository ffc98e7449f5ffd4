//! The admin port, diagnosis, history and logs.

mod access;
mod budget;
mod diagnosis;
mod figures;
mod fleet;
mod history;
mod logs;
mod manual;
mod port;

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use regex::Regex;
use serde_json::Value;

use crate::support::{Launch, Redis, Reply, Sidecar, TIMEOUT, eventually};

const PAGES: &str = "cache:* name=pages wait=60s lease=60s";

#[track_caller]
fn field<'a>(row: &'a Reply, name: &str) -> &'a Reply {
    let pair = row.items().chunks(2).find(|pair| pair[0] == name);
    &pair.unwrap_or_else(|| panic!("no {name} in {row:?}"))[1]
}

/// A sidecar with an admin port.
struct Watched {
    sidecar: Sidecar,
    address: String,
    /// The one in the logged link, if it has one.
    token: String,
}

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Watched {
    fn pages(redis: &Redis) -> Self {
        Self::start(Sidecar::to(redis.url()).rule(PAGES))
    }

    fn start(launch: Launch) -> Self {
        Self::adopt(launch.flags("--admin 127.0.0.1:0").start())
    }

    fn adopt(sidecar: Sidecar) -> Self {
        let link = Regex::new(r#"http://([^/]+)/(?:#token=(\w+))?["\n]"#).unwrap();
        let (address, token) = eventually(|| {
            let log = sidecar.log();
            let link = link.captures(&log).ok_or("the dashboard's link")?;
            Ok((link[1].to_owned(), link.get(2).map_or("", |token| token.as_str()).to_owned()))
        });
        Self { sidecar, address, token }
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).expect("the admin port");
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream
    }

    /// `line` is a method and a path.
    fn request(&self, line: &str, headers: &[&str], body: &str) -> Answer {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let (mut stream, mut response, length) = (self.connect(), String::new(), body.len());
        let head = format!("{line} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {length}\r\n");
        stream.write_all(format!("{head}{headers}\r\n{body}").as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").expect("a response");
        Answer { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    fn get(&self, path: &str) -> Answer {
        self.request(&format!("GET {path}"), &[], "")
    }

    fn bearer(&self) -> String {
        format!("Authorization: Bearer {}", self.token)
    }

    fn json(&self, path: &str) -> Value {
        let answer = self.request(&format!("GET {path}"), &[&self.bearer()], "");
        serde_json::from_str(&answer.body).unwrap_or_else(|_| panic!("{}", answer.body))
    }

    /// The value of one series, named as `/metrics` spells it but without the prefix.
    #[track_caller]
    fn metric(&self, series: &str) -> f64 {
        let (metrics, start) = (self.get("/metrics").body, format!("snowshed_{series} "));
        let value = metrics.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {series} in {metrics}")).parse().unwrap()
    }

    #[track_caller]
    fn await_status(&self, path: &str, status: u16) {
        eventually(|| match self.get(path).status {
            found if found == status => Ok(()),
            found => Err(format!("{path} answers {found}, not {status}")),
        });
    }
}
