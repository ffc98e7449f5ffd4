//! The servers and clients of one `.wire` file, and what each line does to them.

use std::{collections::HashMap, thread};

use crate::{
    pattern::{Pattern, Variables},
    support::{Client, Command, Gateway, Launch, Profile, Redis, Reply, Sidecar, Word, eventually, words},
};

#[derive(Default)]
pub struct Stage {
    clients: HashMap<String, Client>,
    sidecars: Vec<Sidecar>,
    gateway: Option<Gateway>,
    redis: Option<Redis>,
    /// The settings for the next `start`.
    launch: Option<Launch>,
    variables: Variables,
}

impl Stage {
    pub fn perform(&mut self, line: &str) {
        let (head, rest) = split(line);
        let (directive, place) = head.split_once('@').unwrap_or((head, "1"));
        match directive {
            "server" => self.control_redis(rest),
            "rule" => self.launch = Some(self.take_launch().rule(rest)),
            "set" => self.launch = Some(self.take_launch().set(rest)),
            "flags" => self.launch = Some(self.take_launch().flags(rest)),
            "start" => self.start(if rest.is_empty() { 1 } else { rest.parse().expect("a count") }),
            "info" => self.await_info(place, rest),
            "keys" => self.await_keys(rest.parse().expect("a count")),
            "log" => self.sidecar(place).await_log(rest),
            "sleep" => thread::sleep(humantime::parse_duration(rest).expect("a duration")),
            "until" => eventually(|| self.converse(rest)),
            "repeat" => {
                let (count, step) = split(rest);
                for round in 1..=count.parse::<u32>().expect("a count") {
                    self.perform(&step.replace("{i}", &round.to_string()));
                }
            }
            _ => self.converse(line).unwrap_or_else(|why| panic!("{why}")),
        }
    }

    pub fn logs(&self) -> String {
        (1..).zip(&self.sidecars).map(|(n, sidecar)| format!("--- sidecar {n}\n{}", sidecar.log())).collect()
    }

    pub fn redis(&mut self) -> &mut Redis {
        self.redis.get_or_insert_with(Redis::start)
    }

    fn control_redis(&mut self, action: &str) {
        match action {
            "kill" => self.redis().kill(),
            "restart" => self.redis().restart(),
            "freeze" => self.redis().freeze(),
            "thaw" => self.redis().thaw(),
            options => {
                assert!(self.redis.replace(Redis::with(options)).is_none(), "server options come first")
            }
        }
    }

    fn take_launch(&mut self) -> Launch {
        self.launch.take().unwrap_or_else(|| Sidecar::to(self.upstream()))
    }

    fn upstream(&mut self) -> String {
        let Some(profile) = Profile::chosen() else { return self.redis().url() };
        let gateway = self.gateway.take().unwrap_or_else(|| Gateway::new(self.redis(), profile));
        self.gateway.insert(gateway).url()
    }

    fn start(&mut self, count: usize) {
        let launch = self.take_launch();
        self.sidecars.extend((0..count).map(|_| launch.start()));
    }

    fn sidecar(&mut self, number: &str) -> &Sidecar {
        if self.sidecars.is_empty() {
            self.start(1);
        }
        &self.sidecars[number.parse::<usize>().expect("a sidecar's number") - 1]
    }

    fn await_info(&mut self, place: &str, expectation: &str) {
        let (name, pattern) = split(expectation);
        let (sidecar, patterns) = (self.sidecar(place), Pattern::parse_all(pattern));
        eventually(|| match Reply::Int(sidecar.stat(name)) {
            value if patterns[0].matches(&value, b"", &mut Variables::new()) => Ok(()),
            value => Err(format!("got {value:?}")),
        });
    }

    fn await_keys(&mut self, count: usize) {
        eventually(|| match self.client("redis").keys() {
            keys if keys.len() == count => Ok(()),
            keys => Err(format!("got {keys:?}")),
        });
    }

    fn client(&mut self, name: &str) -> &mut Client {
        if !self.clients.contains_key(name) {
            let client = match name.split_once('@').map_or(name, |(_, place)| place) {
                "redis" => self.redis().client(),
                place if name.contains('@') => self.sidecar(place).client(),
                _ => self.sidecar("1").client(),
            };
            self.clients.insert(name.to_owned(), client);
        }
        self.clients.get_mut(name).expect("just connected")
    }

    /// A line that starts with a client's name.
    fn converse(&mut self, line: &str) -> Result<(), String> {
        let (head, rest) = split(line);
        let name = head.trim_end_matches(['<', '>']);
        let (request, expected) =
            rest.split_once(" => ").map_or((rest, None), |(ask, reply)| (ask, Some(reply)));
        let bytes = match (&head[name.len()..], rest) {
            (">", _) => self.encode(request),
            (">>", _) => words(request, b"").into_iter().flat_map(|word| word.bytes).collect(),
            ("<", _) => return self.expect(name, rest),
            ("", "quiet") => {
                let client = self.client(name);
                return if client.is_quiet() { Ok(()) } else { Err(format!("got {:?}", client.try_read())) };
            }
            ("", "closed") => return self.client(name).is_closed().then_some(()).ok_or("it is open".into()),
            ("", "close") => return self.clients.remove(name).map(drop).ok_or("no such client".into()),
            _ => panic!("{head:?} is not a step"),
        };
        self.client(name).write(&bytes);
        expected.map_or(Ok(()), |patterns| self.expect(name, patterns))
    }

    fn encode(&self, commands: &str) -> Vec<u8> {
        let argument = |word: &Word| match word.bare().and_then(|name| self.variables.get(name)) {
            Some(Reply::Int(number)) => number.to_string().into_bytes(),
            Some(saved) => saved.bytes().to_vec(),
            None => word.bytes.clone(),
        };
        let words = words(commands, b"");
        let commands = words.split(|word| word.bare() == Some(";"));
        commands.flat_map(|command| command.iter().map(argument).collect::<Vec<_>>().encode()).collect()
    }

    /// Reads a reply for every pattern, even after a mismatch, so that `until` stays in step.
    fn expect(&mut self, name: &str, patterns: &str) -> Result<(), String> {
        let (mut replies, mut all_match) = (Vec::new(), true);
        for pattern in Pattern::parse_all(patterns) {
            if self.client(name).is_closed() {
                // An `until` tries again on a new connection, as a client library would.
                self.clients.remove(name);
                return Err(format!("got {}, then it was closed", replies.join(" ")));
            }
            let (reply, frame) = self.client(name).read_exactly();
            all_match &= pattern.matches(&reply, &frame, &mut self.variables);
            replies.push(format!("{reply:?}"));
        }
        if all_match { Ok(()) } else { Err(format!("got {}", replies.join(" "))) }
    }
}

fn split(line: &str) -> (&str, &str) {
    line.split_once(' ').map_or((line, ""), |(head, rest)| (head, rest.trim_start()))
}
