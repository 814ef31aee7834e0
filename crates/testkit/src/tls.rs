//! A private certificate authority.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use agemem_servers::TempDirectory;
use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

/// `ca.crt`, and `server.crt` with `server.key`, valid for `localhost` alone. `client.crt` with
/// `client.key` is for the user `certified`. `self_signed.crt` and `version_1.crt`, an X.509 v1
/// certificate, are their own roots, and also use `server.key`.
pub struct Certificates(TempDirectory);

/// A common name and its key.
type Identity<'a> = (&'a str, &'a PKey<Private>);

/// A certificate in PEM format. One of `version` 3 that is its own issuer is an authority.
fn issue_certificate(
    (subject, key): Identity,
    (issuer, issuer_key): Identity,
    version: i32,
) -> Result<Vec<u8>, ErrorStack> {
    let build_name = |common_name| {
        let mut name = X509Name::builder()?;
        name.append_entry_by_text("CN", common_name).map(|()| name.build())
    };
    let mut builder = X509::builder()?;
    builder.set_version(version - 1)?;
    builder.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
    builder.set_subject_name(&*build_name(subject)?)?;
    builder.set_issuer_name(&*build_name(issuer)?)?;
    builder.set_not_before(&*Asn1Time::from_unix(0)?)?;
    builder.set_not_after(&*Asn1Time::days_from_now(1)?)?;
    builder.set_pubkey(key)?;
    if version == 3 {
        let context = builder.x509v3_context(None, None);
        builder.append_extension(SubjectAlternativeName::new().dns(subject).build(&context)?)?;
        if subject == issuer {
            builder.append_extension(BasicConstraints::new().critical().ca().build()?)?;
        }
    }
    builder.sign(issuer_key, MessageDigest::sha256())?;
    builder.build().to_pem()
}

impl Certificates {
    /// Makes new ones.
    pub fn generate() -> Self {
        let keys = [(); 3].map(|()| PKey::ec_gen("prime256v1").unwrap());
        let (authority, server, client) =
            (("authority", &keys[0]), ("localhost", &keys[1]), ("certified", &keys[2]));
        let files = Self(TempDirectory::new().unwrap());
        for (name, pem) in [
            ("ca.crt", issue_certificate(authority, authority, 3)),
            ("server.crt", issue_certificate(server, authority, 3)),
            ("server.key", server.1.private_key_to_pem_pkcs8()),
            ("client.crt", issue_certificate(client, authority, 3)),
            ("client.key", client.1.private_key_to_pem_pkcs8()),
            ("self_signed.crt", issue_certificate(server, server, 3)),
            ("version_1.crt", issue_certificate(server, server, 1)),
        ] {
            std::fs::write(files.path(name), pem.unwrap()).unwrap();
            std::fs::set_permissions(files.path(name), Permissions::from_mode(0o600)).unwrap();
        }
        files
    }

    /// Where one of the files is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path.join(name)
    }
}
