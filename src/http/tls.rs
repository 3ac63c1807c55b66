//! Whom to trust, and which certificate to show.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;

#[derive(Clone, Debug, Default)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub ca_path: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub server_name: Option<String>,
    pub skip_verify: bool,
}

/// The content of the files that [`Tls`] names, as it was at one time.
#[derive(Default, PartialEq, Eq)]
pub struct Pem {
    authorities: Option<Vec<u8>>,
    identity: Option<Vec<u8>>,
}

impl Tls {
    pub(super) fn read_pem(&self) -> Result<Pem> {
        let mut authorities = Vec::from_iter(self.ca_file.clone());
        if let Some(dir) = &self.ca_path {
            let entries = fs::read_dir(dir).with_context(|| format!("cannot read {dir:?}"))?;
            authorities.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()));
            ensure!(!authorities.is_empty(), "{dir:?} holds no certificate");
        }
        Ok(Pem {
            authorities: concatenate(&authorities)?,
            identity: concatenate(self.cert_file.iter().chain(&self.key_file))?,
        })
    }

    pub(super) fn config(&self, pem: &Pem) -> Result<ClientConfig> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = if self.skip_verify {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        } else if let Some(authorities) = &pem.authorities {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authorities).flatten());
            ensure!(!roots.is_empty(), "the CA file holds no PEM certificate");
            builder.with_root_certificates(roots)
        } else {
            builder.with_platform_verifier()?
        };
        let mut config = match &pem.identity {
            Some(identity) => {
                let not_pem = "the client certificate or key is not PEM";
                let chain =
                    CertificateDer::pem_slice_iter(identity).collect::<Result<_, _>>().context(not_pem)?;
                let key = PrivateKeyDer::from_pem_slice(identity).context(not_pem)?;
                builder.with_client_auth_cert(chain, key).context("cert_file and key_file do not fit")?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    }
}

fn concatenate(files: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Option<Vec<u8>>> {
    let read = |file: &Path| fs::read(file).with_context(|| format!("cannot read {file:?}"));
    let contents: Vec<_> = files.into_iter().map(|file| read(file.as_ref())).collect::<Result<_>>()?;
    Ok((!contents.is_empty()).then(|| contents.join(&b'\n')))
}

/// For `verify_ssl = false`.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
