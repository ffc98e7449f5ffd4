//! The pooled connections on which snowshed does its own work.

use std::time::Duration;

use redis::{RedisResult, cmd};
use snowshed::{
    config::{Address, Credentials, Secret, Topology, Upstream},
    upstream::ControlClient,
};
use tokio::{
    runtime::Builder,
    time::{sleep, timeout},
};

use crate::support::Redis;

fn with_control(redis: &Redis, test: impl AsyncFnOnce(ControlClient)) {
    let topology = Topology::Single(Address::Tcp { host: "127.0.0.1".into(), port: redis.port.number });
    let control = ControlClient::new(&Upstream { topology, credentials: None, tls: None }).unwrap();
    Builder::new_current_thread().enable_all().build().unwrap().block_on(test(control));
}

async fn connection_id(control: &ControlClient) -> RedisResult<u64> {
    control.query(0, b"", cmd("CLIENT").arg("ID")).await
}

#[test]
fn a_command_on_an_open_connection_is_all_that_redis_gets() {
    let redis = Redis::start();
    let mut direct = redis.client();
    with_control(&redis, async |control| {
        let first = connection_id(&control).await.unwrap();
        direct.ok("CONFIG RESETSTAT");
        for _ in 0..20 {
            assert_eq!(connection_id(&control).await.unwrap(), first);
        }
        // Redis counts the reset too.
        assert_eq!(direct.count("stats", "total_commands_processed"), 21);
    });
}

#[test]
fn a_paused_write_holds_up_no_other_command_even_after_its_caller_has_gone() {
    let redis = Redis::start();
    let mut direct = redis.client();
    with_control(&redis, async |control| {
        let first = connection_id(&control).await.unwrap();
        direct.ok("CLIENT PAUSE 60000 WRITE");
        let delete = cmd("DEL").arg("k").clone();
        let mut write = Box::pin(control.query::<u64>(0, b"k", &delete));
        assert!(timeout(Duration::from_millis(50), &mut write).await.is_err());
        let second = connection_id(&control).await.unwrap();
        assert_ne!(second, first);
        drop(write);
        assert_eq!(connection_id(&control).await.unwrap(), second);
    });
}

#[test]
fn a_connection_that_redis_has_closed_is_neither_reused_nor_replaced_unasked() {
    let redis = Redis::start();
    let mut direct = redis.client();
    with_control(&redis, async |control| {
        let first = connection_id(&control).await.unwrap();
        assert_eq!(direct.call(format!("CLIENT KILL ID {first}")), 1);
        direct.ok("CONFIG RESETSTAT");
        sleep(Duration::from_millis(100)).await;
        assert_eq!(direct.count("stats", "total_connections_received"), 0);
        assert_ne!(connection_id(&control).await.unwrap(), first);
    });
}

#[test]
fn a_failure_to_connect_reaches_the_caller_with_its_cause() {
    let redis = Redis::with("--requirepass secret");
    with_control(&redis, async |control| {
        let wrong = Credentials { user: None, password: Secret(b"wrong".to_vec()) };
        let error = connection_id(&control.acting_as(Some(wrong))).await.unwrap_err();
        assert_eq!(error.kind(), redis::ErrorKind::AuthenticationFailed);
    });
}
