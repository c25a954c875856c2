//! The server's certificate, and the handshake that begins each connection over HTTPS.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tapetum_models::checkpoint::read_text;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

use super::stall::StallGuard;

#[derive(Clone)]
pub struct Tls(TlsAcceptor);

fn read_chain(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read_text(file)?;
    // The parser's own message may show a line of the file, which may hold the key too.
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let chain = chain.unwrap_or_default();
    ensure!(!chain.is_empty(), "it holds no certificate in PEM format");
    Ok(chain)
}

fn read_key(file: &Path) -> Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(read_text(file)?.as_bytes());
    key.ok().context(
        "it holds no private key in PEM format; give --ssl-keyfile one that has no passphrase",
    )
}

impl Tls {
    /// With no `key_file`, the key is in the file of certificates.
    pub fn read(chain_file: &Path, key_file: Option<&Path>) -> Result<Self> {
        let chain_flag = format!("--ssl-certfile {}", chain_file.display());
        let key_flag = match key_file {
            Some(file) => format!("--ssl-keyfile {}", file.display()),
            None => chain_flag.clone(),
        };
        let chain = read_chain(chain_file).with_context(|| chain_flag.clone())?;
        let key = read_key(key_file.unwrap_or(chain_file)).with_context(|| key_flag.clone())?;
        #[allow(
            deprecated,
            reason = "downloads use this provider too, and a second would double the code"
        )]
        let provider = Arc::new(ring::default_provider());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .with_context(|| format!("the key in {key_flag} cannot be used with {chain_flag}"))?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn accept(&self, stream: StallGuard) -> std::io::Result<TlsStream<StallGuard>> {
        self.0.accept(stream).await
    }
}
