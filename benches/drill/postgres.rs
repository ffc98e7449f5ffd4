//! A throwaway PostgreSQL with a table of posts, reached through a socket in its own folder.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    time::Duration,
};

use tempfile::TempDir;

use crate::{
    origin::{Connection, Origin, Timeout},
    support::{
        machine,
        server::{run, spawn, wait_until},
    },
};

/// Their ids are `1..=POSTS`.
pub const POSTS: usize = 100_000;
/// What the queries of [`Postgres::origin_on_disks`] compete for, and how long each has each one.
pub const DISKS: usize = 4;
pub const DISK_READ: Duration = Duration::from_millis(10);
const NOBODY: u32 = 65534;

pub struct Postgres {
    server: Option<Child>,
    folder: TempDir,
    /// PostgreSQL refuses to run as root.
    as_nobody: bool,
}

impl Postgres {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let as_nobody = fs::metadata(&folder).expect("the folder exists").uid() == 0;
        if as_nobody {
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY))
                .expect("root can give a folder away");
        }
        let mut postgres = Self { server: None, folder, as_nobody };
        run(postgres.command("initdb").args([
            "--no-sync",
            "--no-locale",
            "--auth=trust",
            "--username=drill",
        ]));

        // Not through pg_ctl, which would detach the server from Ctrl-C.
        let mut server = postgres.command("postgres");
        server.args(["-F", "-N", "300", "-h", "", "-k"]).arg(postgres.folder.path()).stderr(Stdio::null());
        postgres.server = Some(spawn(&mut server));
        wait_until("PostgreSQL accepts connections", || {
            postgres.command("pg_isready").arg("--quiet").status().is_ok_and(|status| status.success())
        });
        postgres.query(&format!(
            "CREATE TABLE posts (id bigint PRIMARY KEY, body text);
             INSERT INTO posts SELECT id, repeat(md5(id::text), 4) FROM generate_series(1, {POSTS}) id;
             ANALYZE posts"
        ));
        postgres
    }

    pub fn version() -> String {
        machine::version("PostgreSQL", program("postgres"), "--version")
    }

    /// One line for each row.
    pub fn query(&self, sql: &str) -> String {
        run(self.psql().args(["--command", sql]))
    }

    /// Each query is a lookup by primary key, made longer by `delay`.
    pub fn origin(&self, connections: usize, delay: Duration) -> Origin {
        let delay = delay.as_secs_f64();
        self.pool(connections, Duration::ZERO, move |id| {
            format!("SELECT (SELECT body FROM posts WHERE id = {id}) FROM pg_sleep({delay})")
        })
    }

    /// Each query queues for every disk in turn. A disk is a lock and a sleep, so a database that is
    /// saturated leaves the processor to the rest of the drill.
    pub fn origin_on_disks(&self, connections: usize, timeout: Duration) -> Origin {
        self.query(&format!(
            "CREATE OR REPLACE FUNCTION read_post(post bigint) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
               FOR page IN 1..{DISKS} LOOP
                 BEGIN
                   PERFORM pg_advisory_xact_lock((post + page) % {DISKS});
                   PERFORM pg_sleep({});
                   RAISE 'rolling this block back frees its lock';
                 EXCEPTION WHEN raise_exception THEN END;
               END LOOP;
               RETURN (SELECT body FROM posts WHERE id = post);
             END $$",
            DISK_READ.as_secs_f64(),
        ));
        self.pool(connections, timeout, |id| format!("SELECT read_post({id})")).with_pool_timeout(timeout)
    }

    /// A `statement_timeout` of zero is none.
    fn pool(
        &self,
        connections: usize,
        statement_timeout: Duration,
        sql: impl Fn(usize) -> String + Copy + Send + 'static,
    ) -> Origin {
        Origin::new((0..connections).map(|_| {
            let mut session = Session::open(self.psql());
            let connected =
                session.ask(&format!("SET statement_timeout = {}", statement_timeout.as_millis()));
            assert!(connected.is_ok(), "PostgreSQL takes a setting");
            Box::new(move |id| session.ask(&sql(id))) as Connection
        }))
    }

    fn psql(&self) -> Command {
        let mut psql = self.command("psql");
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"]);
        psql
    }

    /// Without the caller's `PG*` variables, which could point at a real database.
    fn command(&self, name: &str) -> Command {
        let folder = self.folder.path();
        let mut command = Command::new(program(name));
        command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH")).current_dir(folder);
        command.env("PGDATA", folder.join("data")).env("PGHOST", folder);
        command.envs([("PGUSER", "drill"), ("PGDATABASE", "postgres"), ("LC_ALL", "C")]);
        if self.as_nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Killing the server would leave its shared memory behind.
        let _ = self.command("pg_ctl").args(["stop", "--silent", "--mode=immediate"]).status();
        if let Some(server) = &mut self.server {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

fn program(name: &str) -> PathBuf {
    env::var_os("POSTGRES_BIN").map(PathBuf::from).unwrap_or_default().join(name)
}

/// A psql process as one connection, which spares every test build a database driver.
struct Session {
    psql: Child,
    rows: BufReader<ChildStdout>,
}

impl Session {
    fn open(mut psql: Command) -> Self {
        let mut psql = spawn(psql.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()));
        Self { rows: BufReader::new(psql.stdout.take().expect("piped output")), psql }
    }

    /// The last row, unless it is null.
    fn ask(&mut self, sql: &str) -> Result<Option<String>, Timeout> {
        let input = self.psql.stdin.as_mut().expect("piped input");
        input.write_all(format!("{sql};\n\\echo SQLSTATE :SQLSTATE\n").as_bytes()).expect("psql is running");
        let mut row = None;
        loop {
            let line = (&mut self.rows).lines().next().and_then(Result::ok).expect("psql answers");
            match line.strip_prefix("SQLSTATE ") {
                None => row = Some(line).filter(|line| !line.is_empty()),
                Some("00000") => return Ok(row),
                Some("57014") => return Err(Timeout),
                Some(state) => panic!("`{sql}` failed with SQLSTATE {state}"),
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Waiting closes psql's input, which ends it.
        let _ = self.psql.wait();
    }
}
