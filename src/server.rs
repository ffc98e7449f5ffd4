//! Wires the parts together, accepts clients, and drains at the end.

use std::{
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::InfoDict;
use tokio::{
    io::AsyncWriteExt,
    signal::unix::{SignalKind, signal},
    task::spawn_local,
    time::{sleep, timeout},
};

use crate::{
    admin::{self, History, Sidecar, Stage},
    cache::Cache,
    client::{Peer, Service},
    config::{Credentials, Flags, Settings},
    listener::{Accepted, Listener},
    resp::reply,
    upstream::{self, Batch, Lane, Upstream},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// If Redis has not answered after this long, the sidecar reports itself ready anyway.
const FIRST_CONTACT: Duration = Duration::from_secs(2);
/// The drain ends early once no client has been connected for this long.
const EARLY_END_OF_DRAIN: Duration = Duration::from_secs(1);
/// Commands that are in flight when the drain ends get this long to finish.
const LAST_REPLIES: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(20);

pub async fn run(flags: Flags, settings: Settings) -> io::Result<()> {
    let (mut hangup, mut terminate, mut interrupt) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let tls = settings.listen_tls.as_ref().map(upstream::tls::acceptor).transpose()?;
    let listener = Listener::bind(&settings.listen).await?;
    tracing::info!(
        "snowshed {} is listening on {}; {}",
        env!("CARGO_PKG_VERSION"),
        listener.address,
        admin::coverage(&settings)
    );

    let cache = Cache::start(Upstream::start(&settings.upstream, Rc::default())?, &settings);
    let sidecar = Sidecar::new(cache.clone(), flags, settings);
    sidecar.secrets.acceptor.replace(tls);
    spawn_local(admin::fleet::announce(sidecar.clone()));
    spawn_local(admin::reload_on_change(sidecar.clone()));
    if let Some(address) = &sidecar.settings().admin {
        admin::web::start(sidecar.clone(), address).await?;
    }
    let history = sidecar.settings().history.clone().map(|path| History::start(sidecar.clone(), path));
    let service = Service::new(cache, sidecar.clone());
    spawn_local(greet_redis(sidecar.clone(), service.clone()));
    let accepting = spawn_local(accept_clients(listener, sidecar.clone(), service.clone()));

    let is_urgent = loop {
        tokio::select! {
            _ = hangup.recv() => drop(sidecar.reload()),
            _ = terminate.recv() => break false,
            _ = interrupt.recv() => break true,
        }
    };
    sidecar.stage.set(Stage::Draining);
    sidecar.operations.warmer.stand_down();
    if !is_urgent {
        let drain = sidecar.settings().drain;
        tracing::info!("draining for up to {}", humantime::format_duration(drain));
        tokio::select! {
            _ = timeout(drain, until_no_clients(&sidecar, EARLY_END_OF_DRAIN)) => {}
            _ = interrupt.recv() => {}
        }
    }
    accepting.abort();
    drop(accepting.await);
    service.wind_down();
    tokio::select! {
        _ = timeout(LAST_REPLIES, until_no_clients(&sidecar, TICK)) => {}
        _ = interrupt.recv() => {}
    }
    admin::fleet::leave(&sidecar).await;
    if let Some(history) = history {
        history.finish().await;
    }
    tracing::info!("stopped");
    Ok(())
}

async fn until_no_clients(sidecar: &Sidecar, for_how_long: Duration) {
    let received = || sidecar.cache.upstream.counters.connections_received.get();
    let (mut last_seen, mut seen) = (Instant::now(), received());
    while last_seen.elapsed() < for_how_long {
        sleep(TICK).await;
        // A client that connects for each command may come and go between two looks.
        if sidecar.clients.get() > 0 || received() != seen {
            (last_seen, seen) = (Instant::now(), received());
        }
    }
}

/// The sidecar is ready once Redis has answered at all, even to ask for a password, or has had time to.
/// An outage must not keep new pods out of service.
async fn greet_redis(sidecar: Rc<Sidecar>, service: Rc<Service>) {
    let upstream = &sidecar.cache.upstream;
    let contact = async || {
        while upstream.auth_checks.check_account(&upstream.account(None)).await.is_err() {
            sleep(TICK * 10).await;
        }
    };
    let is_late = timeout(FIRST_CONTACT, contact()).await.is_err();
    sidecar.stage.update(|stage| if stage == Stage::Starting { Stage::Ready } else { stage });
    if is_late {
        contact().await;
    }
    let identity = upstream.own_identity(0);
    if identity.account.credentials.is_some() {
        drop(upstream.auth_checks.check_account(&identity.account).await);
    }
    match upstream.exchange(&identity, Lane::Main, None, &Batch::of(&[b"INFO", b"server"])).await {
        Ok(info) => {
            identity.account.rights.may_see_info.set(!reply::is_error(&info));
            let info = InfoDict::new(&String::from_utf8_lossy(reply::text(&info).unwrap_or_default()));
            if let Some(version) = info.get("redis_version") {
                service.redis_version.replace(version);
            }
        }
        Err(failure) if failure.locks_out() && identity.account.credentials.is_some() => {
            let is_padded = |it: &Credentials| it.password.0.trim_ascii() != it.password.0;
            let hint = match &identity.account.credentials {
                Some(it) if is_padded(it) => ", whose password starts or ends with a space",
                _ => "",
            };
            tracing::warn!("Redis refuses the credentials given for snowshed's own work{hint}: {failure}");
        }
        Err(_) => {}
    }
}

/// Counts a client for as long as it is connected.
struct CountedClient(Rc<Sidecar>);

impl Drop for CountedClient {
    fn drop(&mut self) {
        self.0.clients.update(|count| count - 1);
    }
}

async fn accept_clients(listener: Listener, sidecar: Rc<Sidecar>, service: Rc<Service>) {
    let counters = &sidecar.cache.upstream.counters;
    loop {
        let Accepted { mut stream, reached, is_from_this_host, is_surplus } = listener.accept().await;
        let settings = sidecar.settings();
        if is_surplus || sidecar.clients.get() >= sidecar.max_clients() && !service.make_room() {
            counters.connections_rejected.add_one();
            // Surplus clients are refused one at a time, since each takes a file descriptor.
            drop(timeout(TICK * 5, stream.write_all(b"-ERR max number of clients reached\r\n")).await);
            continue;
        }
        counters.connections_received.add_one();
        sidecar.clients.update(|count| count + 1);
        let (counted, peer) = (
            CountedClient(sidecar.clone()),
            Peer { reached, is_remote: settings.protected_mode && !is_from_this_host },
        );
        let Some(tls) = sidecar.secrets.acceptor.borrow().clone() else {
            spawn_local(futures_util::FutureExt::map(service.serve(stream, peer), move |()| drop(counted)));
            continue;
        };
        let (handshake, service) =
            (Box::pin(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream))), service.clone());
        spawn_local(async move {
            if let Ok(Ok(stream)) = handshake.await {
                service.serve(Box::new(stream), peer).await;
            }
            drop(counted);
        });
    }
}
