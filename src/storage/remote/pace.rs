//! A minimum transfer rate, to time out connections that only trickle data.
//!
//! A timeout for each read starts again with every byte, and one for a whole reply would depend on
//! its size. So bytes are counted as they leave the socket, where headers, bodies and the records
//! of TLS are all alike.

use std::time::{Duration, Instant};

use ureq::unversioned::transport::{
    Buffers, ConnectProxyConnector, ConnectionDetails, Connector, NextTimeout, RustlsConnector,
    SocksConnector, TcpConnector, Transport,
};
use ureq::{Error, Timeout};

/// The least that has to arrive in each period of waiting. It is small because 64 connections may
/// share one slow link.
const LEAST_BYTES: usize = 4 << 10;
/// The timeout reported for a connection that is too slow. No other timeout of ours uses it.
pub(super) const TOO_SLOW: Timeout = Timeout::RecvBody;

/// ureq's usual connector chain, with the rate check inserted below TLS.
pub(super) fn connector(period: Duration) -> impl Connector {
    ().chain(SocksConnector::default())
        .chain(ConnectProxyConnector::default())
        .chain(TcpConnector::default())
        .chain(Pacer { period })
        .chain(RustlsConnector::default())
}

#[derive(Debug)]
struct Pacer {
    period: Duration,
}

impl<T: Transport> Connector<T> for Pacer {
    type Out = Paced<T>;

    fn connect(&self, _: &ConnectionDetails, inner: Option<T>) -> Result<Option<Paced<T>>, Error> {
        Ok(inner.map(|inner| Paced { inner, period: self.period, count: Count::default() }))
    }
}

#[derive(Debug)]
struct Paced<T> {
    inner: T,
    period: Duration,
    count: Count,
}

/// The wait and the bytes received since the last request, or since `LEAST_BYTES` last arrived.
/// Time that the reader spends between reads is not counted.
#[derive(Debug, Default)]
struct Count {
    waited: Duration,
    received: usize,
}

impl<T: Transport> Transport for Paced<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.count = Count::default();
        self.inner.transmit_output(amount, timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        if self.count.waited > self.period {
            return Err(Error::Timeout(TOO_SLOW));
        }
        let before = self.buffers().input().len();
        let started = Instant::now();
        let has_input = self.inner.await_input(timeout)?;
        self.count.waited += started.elapsed();
        self.count.received += self.buffers().input().len().saturating_sub(before);
        if self.count.received >= LEAST_BYTES {
            self.count = Count::default();
        }
        Ok(has_input)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
