//! S3 and the stores that imitate it, through the AWS SDK with its own retries and timeouts switched off.
//!
//! The instance-metadata service is asked only for credentials, and only when nothing else supplies them.

use std::ops::Range;
use std::sync::{PoisonError, RwLock};

use async_trait::async_trait;
use aws_config::sts::AssumeRoleProvider;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation,
    StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use secrecy::{ExposeSecret, SecretString};

use super::fault::{Fault, Kind, causes};
use super::location::{Bucket, S3Options};
use super::service::{Content, Page, Receipt, Requests};

const DEFAULT_REGION: &str = "us-east-1";

pub struct S3Client {
    /// Replaced when the store names another region for the bucket.
    sdk: RwLock<aws_sdk_s3::Client>,
    bucket: String,
    options: S3Options,
}

impl S3Client {
    pub async fn new(bucket: &Bucket, options: &S3Options) -> Self {
        let from_environment = |name| std::env::var(name).ok().filter(|region| !region.is_empty());
        let region = options.region.clone().or_else(|| from_environment("AWS_REGION"));
        let region = region.or_else(|| from_environment("AWS_DEFAULT_REGION")).unwrap_or(DEFAULT_REGION.to_owned());
        let mut loader = aws_config::defaults(BehaviorVersion::latest()).region(Region::new(region));
        let expose = |secret: &SecretString| secret.expose_secret().to_owned();
        if let Some((key, secret)) = &options.keys {
            let token = options.session_token.as_ref().map(expose);
            loader = loader.credentials_provider(Credentials::new(expose(key), expose(secret), token, None, "URI"));
        }
        let shared = loader.load().await;
        let mut config = aws_sdk_s3::config::Builder::from(&shared)
            .force_path_style(options.path_style)
            .accelerate(options.accelerate)
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            // Many imitations reject the checksum trailers that the SDK would add.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        if let Some(endpoint) = &bucket.endpoint {
            config = config.endpoint_url(endpoint.as_str().trim_end_matches('/'));
        }
        if let Some(role) = &options.role_arn {
            let mut role = AssumeRoleProvider::builder(role).session_name("redoubt").configure(&shared);
            if let Some(id) = &options.external_id {
                role = role.external_id(expose(id));
            }
            config = config.credentials_provider(role.build().await);
        }
        let sdk = RwLock::new(aws_sdk_s3::Client::from_conf(config.build()));
        Self { sdk, bucket: bucket.name.clone(), options: options.clone() }
    }

    /// Sends a request, and once more if the reply says that the bucket is in another region.
    async fn send<T, E, F>(&self, request: impl Fn(aws_sdk_s3::Client) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let sdk = self.sdk.read().unwrap_or_else(PoisonError::into_inner).clone();
        let error = match request(sdk.clone()).await {
            Ok(output) => return Ok(output),
            Err(error) => error,
        };
        let redirect = error.raw_response().filter(|reply| matches!(reply.status().as_u16(), 301 | 307 | 400));
        let region = redirect.and_then(|reply| reply.headers().get("x-amz-bucket-region"));
        let region = region.map(|name| Region::new(name.to_owned()));
        let Some(region) = region.filter(|region| Some(region) != sdk.config().region()) else {
            return Err(self.classify(&error));
        };
        let sdk = aws_sdk_s3::Client::from_conf(sdk.config().to_builder().region(region).build());
        *self.sdk.write().unwrap_or_else(PoisonError::into_inner) = sdk.clone();
        request(sdk).await.map_err(|error| self.classify(&error))
    }

    /// The SDK fetches new credentials for the attempt that follows an expired token, unless they are the URI's own.
    fn classify<E: ProvideErrorMetadata + std::error::Error + 'static>(&self, error: &SdkError<E>) -> Fault {
        let can_renew = self.options.keys.is_none() || self.options.role_arn.is_some();
        match error.code() {
            Some("ExpiredToken" | "TokenRefreshRequired") if can_renew => {
                Fault { kind: Kind::Transient, ..classify(error) }
            }
            _ => classify(error),
        }
    }

    /// A bucket with object lock takes no upload without a checksum.
    fn checksum(&self) -> Option<ChecksumAlgorithm> {
        self.options.object_lock.then_some(ChecksumAlgorithm::Crc32)
    }
}

/// Applies the URI's options for new objects; the SDK has the same setters on two unrelated builders.
macro_rules! new_object {
    ($client:expr, $builder:expr, $key:expr) => {
        $builder
            .bucket(&$client.bucket)
            .key($key)
            .set_storage_class($client.options.storage_class.as_deref().map(Into::into))
            .set_server_side_encryption($client.options.sse.as_deref().map(Into::into))
            .set_ssekms_key_id($client.options.sse_kms_key_id.clone())
            .set_acl($client.options.acl.as_deref().map(Into::into))
            .set_checksum_algorithm($client.checksum())
    };
}

#[async_trait]
impl Requests for S3Client {
    async fn list(&self, prefix: &str, token: Option<String>) -> Result<Page, Fault> {
        let request = |sdk: aws_sdk_s3::Client| {
            sdk.list_objects_v2().bucket(&self.bucket).prefix(prefix).set_continuation_token(token.clone()).send()
        };
        let page = self.send(request).await?;
        let token = page.next_continuation_token.filter(|token| !token.is_empty());
        if page.is_truncated == Some(true) && token.is_none() {
            return Err(incomplete("the token for the next page"));
        }
        let objects = page.contents.unwrap_or_default().into_iter();
        let objects = objects.map(|object| object.key.zip(object.size.and_then(|size| size.try_into().ok())));
        let objects = objects.collect::<Option<_>>().ok_or_else(|| incomplete("an object's name or size"))?;
        Ok(Page { objects, token: token.filter(|_| page.is_truncated != Some(false)) })
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Content, Fault> {
        let range = range.map(|range| format!("bytes={}-{}", range.start, range.end - 1));
        let reply =
            self.send(|sdk| sdk.get_object().bucket(&self.bucket).key(key).set_range(range.clone()).send()).await?;
        let extent = match &reply.content_range {
            Some(header) => start_and_size(header),
            None => reply.content_length.and_then(|size| Some((0, size.try_into().ok()?))),
        };
        let (start, size) = extent.ok_or_else(|| incomplete("the object's size"))?;
        let body = stream::try_unfold(reply.body, |mut body| async move {
            let chunk = body.try_next().await.map_err(|error| Fault::from_transport(&error))?;
            Ok(chunk.map(|chunk| (chunk, body)))
        });
        Ok(Content { size, start, etag: reply.e_tag, body: body.boxed() })
    }

    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), Fault> {
        let request = |sdk: aws_sdk_s3::Client| {
            let put = new_object!(self, sdk.put_object(), key).body(bytes.clone().into()).customize();
            if self.options.signs_bodies { put } else { put.disable_payload_signing() }.send()
        };
        self.send(request).await.map(drop)
    }

    async fn delete(&self, key: &str) -> Result<(), Fault> {
        self.send(|sdk| sdk.delete_object().bucket(&self.bucket).key(key).send()).await.map(drop)
    }

    async fn start_upload(&self, key: &str) -> Result<String, Fault> {
        let reply = self.send(|sdk| new_object!(self, sdk.create_multipart_upload(), key).send()).await?;
        reply.upload_id.ok_or_else(|| incomplete("the upload's id"))
    }

    async fn put_part(&self, key: &str, upload: &str, index: usize, bytes: Bytes) -> Result<Receipt, Fault> {
        let request = |sdk: aws_sdk_s3::Client| {
            let part = sdk.upload_part().bucket(&self.bucket).key(key).upload_id(upload);
            let part = part.part_number(index as i32 + 1).set_checksum_algorithm(self.checksum());
            part.body(bytes.clone().into()).send()
        };
        let reply = self.send(request).await?;
        let id = reply.e_tag.ok_or_else(|| incomplete("the part's ETag"))?;
        Ok(Receipt { id, crc32: reply.checksum_crc32.filter(|_| self.options.object_lock) })
    }

    async fn finish_upload(&self, key: &str, upload: &str, parts: &[Receipt]) -> Result<(), Fault> {
        let parts = parts.iter().zip(1..).map(|(part, number)| {
            let completed = CompletedPart::builder().part_number(number).e_tag(&part.id);
            completed.set_checksum_crc32(part.crc32.clone()).build()
        });
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts.collect())).build();
        let request = |sdk: aws_sdk_s3::Client| {
            let finish = sdk.complete_multipart_upload().bucket(&self.bucket).key(key).upload_id(upload);
            finish.multipart_upload(parts.clone()).send()
        };
        self.send(request).await.map(drop)
    }

    async fn abort_upload(&self, key: &str, upload: &str) -> Result<(), Fault> {
        self.send(|sdk| sdk.abort_multipart_upload().bucket(&self.bucket).key(key).upload_id(upload).send())
            .await
            .map(drop)
    }
}

/// From a `Content-Range` of the form `bytes 100-199/5000`.
fn start_and_size(header: &str) -> Option<(u64, u64)> {
    let (range, size) = header.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, size.parse().ok()?))
}

fn incomplete(what: &str) -> Fault {
    Fault::new(Kind::Refused, format!("the store's reply lacks {what}"))
}

fn classify<E: ProvideErrorMetadata + std::error::Error + 'static>(error: &SdkError<E>) -> Fault {
    let mut fault = Fault::from_transport(error);
    match error {
        SdkError::ServiceError(reply) => {
            return Fault::from_reply(reply.raw().status().as_u16(), error.code(), error.message());
        }
        SdkError::ConstructionFailure(_) => fault.kind = Kind::Refused,
        // The SDK reports missing credentials and impossible options as a failure to send, in types that it keeps
        // to itself.
        SdkError::DispatchFailure(failure) if !failure.is_io() && !failure.is_timeout() => {
            let story = causes(error).map(|cause| cause.to_string().to_lowercase()).collect::<Vec<_>>().join(": ");
            let network = causes(error).any(|cause| cause.is::<std::io::Error>()) || story.contains("timed out");
            if story.contains("no credentials") || story.contains("provider was not enabled") {
                fault = Fault::new(Kind::Refused, "no credentials were found in the URI or in the AWS default chain");
            } else if failure.is_user() || !network && ["credential", "endpoint"].iter().any(|w| story.contains(w)) {
                fault.kind = Kind::Refused;
            }
        }
        _ => {}
    }
    fault
}
