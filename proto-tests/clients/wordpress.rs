//! WordPress with MariaDB. `WORDPRESS` may name the folder of another version than Debian's.

use std::{os::unix::net::UnixStream, process::Command, time::Instant};

use crate::{
    app::App,
    support::{Port, Process, Redis, Sidecar},
};

struct Blog {
    app: App,
    _database: Process,
}

impl Blog {
    fn install(port: &Port) -> Self {
        let (folder, mut mariadb) = (tempfile::tempdir().expect("a folder"), Command::new("mariadbd"));
        let socket = folder.path().join("socket");
        mariadb.args(["--no-defaults", "--skip-networking", "--skip-grant-tables", "--user=root"]);
        mariadb.arg("--datadir").arg(folder.path()).arg("--socket").arg(&socket);
        mariadb.args(["--innodb-flush-log-at-trx-commit=0", "--innodb-log-file-size=8M"]);
        let mut database = Process::spawn(mariadb, folder);
        database.await_ready(|_| UnixStream::connect(&socket).is_ok());
        let app = App::with_arguments("php/wordpress.php", &[port.to_string().as_ref(), socket.as_ref()]);
        Self { app, _database: database }
    }

    fn change(&mut self, request: &str) {
        assert_eq!(self.app.ask(request), "done=1");
    }

    /// Every visitor must see `title` on top. Gives the number of main queries.
    #[track_caller]
    fn visit(&mut self, visitors: usize, title: &str) -> usize {
        let answer = self.app.ask(&format!("visit {visitors}"));
        let count =
            |word: &str| answer.split(' ').find_map(|pair| pair.strip_prefix(word)?[1..].parse().ok());
        assert_eq!(count(title), Some(visitors), "{answer}");
        count("query").unwrap_or(0)
    }

    /// The main queries of 30 visitors after a flush, a publish and an edit.
    fn incidents(&mut self, redis: &Redis) -> [usize; 3] {
        self.change("publish first");
        self.visit(1, "first");
        redis.client().ok("FLUSHALL");
        let flushed = self.visit(30, "first");
        self.change("publish second");
        let published = self.visit(30, "second");
        self.change("edit edited");
        [flushed, published, self.visit(30, "edited")]
    }

    fn median_lone_visit_ms(&mut self) -> f64 {
        let mut times = [(); 41].map(|()| {
            let started = Instant::now();
            assert_eq!(self.visit(1, "edited"), 0);
            started.elapsed()
        });
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1000.0
    }
}

#[test]
fn wordpress() {
    let redis = Redis::start();
    let mut blog = Blog::install(&redis.port);
    let (plain, plain_ms) = (blog.incidents(&redis), blog.median_lone_visit_ms());

    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).flags("--preset wordpress").start();
    let mut blog = Blog::install(&sidecar.port);
    let ours = blog.incidents(&redis);
    let waits = || ["reads_held", "reads_queued"].map(|name| sidecar.stat(name));
    let (before, our_ms, after) = (waits(), blog.median_lone_visit_ms(), waits());
    let [holds, queued] = [0, 1].map(|at| after[at] - before[at]);
    println!("plain {plain:?} and {plain_ms:.1} ms alone, advised {ours:?} and {our_ms:.1} ms alone");

    assert!(holds <= 10, "lone visitors were held {holds} times, for ten images that do not exist");
    assert_eq!(queued, 0, "lone visitors queued for permits");
    assert!(plain.iter().all(|&queries| queries > 5), "there was no stampede to prevent");
    assert!(ours.iter().all(|queries| (1..=2).contains(queries)), "the preset let visitors through");
}
