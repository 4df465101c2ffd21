//! Serves the supervisor's requests.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use casemate_protocol::control::{Attach, ContainerId, Notice, Request, microseconds};
use casemate_protocol::{CONTROL_PORT, STREAM_PORT, VERSION, frame};
use rustix::time::ClockId;
use socket2::Socket;

use crate::bundle::Pod;
use crate::container::{self, Container};
use crate::family::{self, Families};
use crate::net::{self, Network};
use crate::process::Processes;
use crate::shares::Shares;
use crate::{background, clone, copy, driver, lock, relay, thrashing, trust, vsock};

/// The way to tell the host something, from any thread.
#[derive(Clone)]
pub struct Host {
    socket: Arc<Mutex<Socket>>,
    has_failed: Arc<AtomicBool>,
}

impl Host {
    /// If the host has gone, the loop that reads from it ends the guest.
    pub fn tell(&self, notice: &Notice) {
        let _ = frame::write(&*lock(&self.socket), notice);
    }

    /// No request is served after this. Init stays up until the host hangs up, since powering off
    /// could lose the reason on its way.
    pub fn fail(&self, reason: &str) {
        self.has_failed.store(true, Ordering::SeqCst);
        self.tell(&Notice::Failed(brief(reason)));
    }
}

/// Text cut to fit in a notice, however it is escaped.
pub fn brief(text: &str) -> String {
    text.chars().take(500).collect()
}

const DRIVERS: &str = "the kernel needs ACPI, virtio-mmio and virtio-vsock";

/// Returns when the host hangs up.
pub fn serve() -> Result<()> {
    let streams = vsock::listen(STREAM_PORT).context(DRIVERS)?;
    let (mut control, host) = greet()?;
    let families = Arc::new(Mutex::new(Families::mount()?));
    let guest = Arc::new(Guest {
        containers: Mutex::default(),
        dying: Mutex::default(),
        pod: Pod::default(),
        shares: Arc::default(),
        driver: OnceLock::new(),
        processes: Mutex::new(Processes::new(host, families.clone()).into()),
        network: Mutex::default(),
    });
    let for_streams = guest.clone();
    background(move || {
        loop {
            let socket = relay::accept(&streams);
            let guest = for_streams.clone();
            background(move || guest.attach(socket));
        }
    });
    loop {
        let processes = guest.processes();
        match frame::read(&control) {
            Ok(Some(_)) if processes.host.has_failed.load(Ordering::SeqCst) => {}
            Ok(Some(request)) => {
                if let Err(error) = guest.handle(request, &processes) {
                    processes.host.fail(&format!("{error:#}"));
                }
            }
            // This is a clone. What has the old host goes on talking to a dead connection.
            _ if processes.is_frozen() => {
                processes.abandon_streams();
                let host;
                (control, host) = greet()?;
                *lock(&guest.processes) = Processes::new(host, families.clone()).into();
            }
            end => return Ok(end.map(drop)?),
        }
    }
}

fn greet() -> Result<(Socket, Host)> {
    let control = vsock::connect(CONTROL_PORT).context(DRIVERS)?;
    let host = Host { socket: Arc::new(control.try_clone()?.into()), has_failed: Arc::default() };
    host.tell(&Notice::Hello { version: VERSION });
    Ok((control, host))
}

struct Guest {
    containers: Mutex<HashMap<ContainerId, Arc<Container>>>,
    /// Removed containers whose processes may still have writes for a share.
    dying: Mutex<Vec<Arc<Container>>>,
    pod: Pod,
    shares: Arc<Shares>,
    /// The driver layer's disk.
    driver: OnceLock<String>,
    /// Those that the present host knows.
    processes: Mutex<Arc<Processes>>,
    network: Mutex<Option<Arc<Network>>>,
}

impl Guest {
    fn processes(&self) -> Arc<Processes> {
        lock(&self.processes).clone()
    }

    fn handle(&self, request: Request, processes: &Arc<Processes>) -> Result<()> {
        let host = &processes.host;
        match request {
            Request::Configure { hostname, now, scratch, driver, ingress } => {
                set_clock(microseconds(now));
                rustix::system::sethostname(hostname.as_bytes())?;
                container::mount_scratch(&scratch)?;
                if let Some(device) = driver.as_deref().map(container::device).transpose()? {
                    driver::load(self.driver.get_or_init(|| device))?;
                }
                let network = Network::capture()?;
                network.serve_published_ports(ingress);
                *lock(&self.network) = Some(network);
                background(|| drop(thrashing::watch()));
            }
            Request::Freeze(number) => processes.freeze(number)?,
            Request::Thaw => processes.thaw()?,
            Request::Resume { hostname, now, seed, ingress } => {
                set_clock(microseconds(now));
                clone::reseed(seed).context("cannot reseed the kernel's generator")?;
                let old = rustix::system::uname().nodename().to_string_lossy().into_owned();
                rustix::system::sethostname(hostname.as_bytes())?;
                for container in lock(&self.containers).values() {
                    // Its programs may have made those files anything at all.
                    let _ = container.enter(|| clone::rename_host(&old, &hostname));
                }
                lock(&self.network).iter().for_each(|own| own.serve_published_ports(ingress));
                family::freeze(false)?;
            }
            Request::ReadClock => host.tell(&Notice::Clock(microseconds(SystemTime::now()))),
            Request::ShiftClock(by) => {
                set_clock(microseconds(SystemTime::now()).saturating_add(by))
            }
            Request::CreateContainer { container, disk } => {
                let made = Container::create(container.0, &disk)?;
                let authority = net::authority().context("cannot get the run's CA")?;
                made.enter(|| trust::install(&authority)).context("cannot install the run's CA")?;
                if let Some(device) = self.driver.get() {
                    made.enter(|| driver::install(device))
                        .context("cannot install the driver layer")?;
                }
                lock(&self.containers).insert(container, made.into());
            }
            Request::RemoveContainer(container) => {
                let removed = lock(&self.containers).remove(&container).inspect(|own| own.kill());
                lock(&self.dying).extend(removed.filter(|_| !self.shares.is_empty()));
            }
            Request::Mount { share, container, path, is_directory, user } => {
                let place = (path.as_ref(), is_directory);
                let mounted = self.shares.mount(share, self.container(container), place, &user);
                let failure = mounted.err().map(|error| brief(&format!("{error:#}")));
                host.tell(&Notice::Mounted(share, failure));
            }
            Request::Spawn { process, container, command } => {
                let start = self.pod.launch(container, &command).unwrap_or_else(|| {
                    self.container(container).and_then(|own| processes.launch(&own, &command))
                });
                processes.adopt(process, start);
            }
            Request::Build { container, bundle, places } => {
                let built =
                    self.pod.build(container, *bundle, &places, &self.shares, self.driver.get());
                let failure = built.err().map(|error| brief(&format!("{error:#}")));
                host.tell(&Notice::Built(container, failure));
            }
            Request::ContainerOp(container, care) => {
                let usage = self.pod.tend(container, &care);
                host.tell(&Notice::ContainerOpDone(
                    usage.map_err(|error| brief(&format!("{error:#}"))),
                ));
            }
            Request::Retire(container, unused) => {
                let finish = self.pod.retire(container);
                let shares = self.shares.clone();
                let host = host.clone();
                background(move || {
                    finish();
                    shares.flush();
                    unused.into_iter().for_each(|share| shares.unmount(share));
                    host.tell(&Notice::Retired(container));
                });
            }
            Request::WatchPorts(known) => {
                let network = lock(&self.network).clone().context("there is no network")?;
                let host = host.clone();
                background(move || host.tell(&Notice::Listening(network.await_ports(&known))));
            }
            Request::Signal { process, signal, group } => processes.signal(process, signal, group),
            Request::Kill(process) => processes.kill(process)?,
            Request::Resize(process, size) => processes.resize(process, size),
            Request::Release(process) => processes.release(process),
            Request::Flush => {
                let network = lock(&self.network).clone();
                let host = host.clone();
                let dying = std::mem::take(&mut *lock(&self.dying));
                let shares = self.shares.clone();
                background(move || {
                    dying.iter().for_each(|container| container.wait());
                    shares.flush();
                    network.inspect(|network| network.flush());
                    host.tell(&Notice::Flushed);
                });
            }
        }
        Ok(())
    }

    fn attach(&self, socket: Socket) {
        match frame::read(&socket) {
            Ok(Some(Attach::Stream(id, stream))) => self.processes().attach(id, stream, socket),
            Ok(Some(Attach::Share(share))) => self.shares.attach(share, socket),
            Ok(Some(Attach::CopyIn { container, path, name, user })) => {
                let container = self.container(container);
                copy::inward(container, &socket, path.as_ref(), name.as_deref(), &user);
            }
            Ok(Some(Attach::CopyOut { container, path })) => {
                copy::outward(self.container(container), &socket, path.as_ref());
            }
            Ok(None) | Err(_) => {}
        }
    }

    fn container(&self, id: ContainerId) -> io::Result<Arc<Container>> {
        let container = lock(&self.containers).get(&id).cloned();
        container.ok_or_else(|| io::Error::other("its container does not exist"))
    }
}

/// A shift can overshoot if a program sets the clock meanwhile. The host's next look fixes that.
fn set_clock(microseconds: i64) {
    if let Ok(time) = Duration::from_micros(microseconds.max(0).unsigned_abs()).try_into() {
        let _ = rustix::time::clock_settime(ClockId::Realtime, time);
    }
}
