//! A stand-in for the application's web server.

use std::{
    io::{BufRead, BufReader, Write},
    sync::{Arc, Mutex},
};

use super::acceptor::Acceptor;

#[derive(Clone, Debug)]
pub struct Request {
    /// With its query string.
    pub path: String,
    headers: Vec<String>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut pairs = self.headers.iter().filter_map(|line| line.split_once(':'));
        pairs.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }
}

pub struct Site {
    acceptor: Acceptor,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Site {
    /// `respond` returns a status and a body. It may block: each request has its own thread.
    pub fn start(respond: impl Fn(&Request) -> (u16, String) + Send + Sync + 'static) -> Self {
        Self::raw(move |request| {
            let (status, body) = respond(request);
            format!(
                "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                body.len()
            )
        })
    }

    /// `respond` returns the whole response, headers included.
    pub fn raw(respond: impl Fn(&Request) -> String + Send + Sync + 'static) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&requests);
        let acceptor = Acceptor::start(move |mut stream| {
            let mut head =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let Some(path) = head.next().and_then(|line| line.split(' ').nth(1).map(str::to_owned)) else {
                return;
            };
            let request = Request { path, headers: head.collect() };
            seen.lock().unwrap().push(request.clone());
            // A caller that has given up is not this server's failure.
            drop(stream.write_all(respond(&request).as_bytes()));
        });
        Self { acceptor, requests }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.acceptor.address)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn paths(&self) -> Vec<String> {
        self.requests().into_iter().map(|request| request.path).collect()
    }
}
