//! The chart in a real control plane: etcd, the API server and the controllers that make pods. There is no kubelet, so
//! the pods stay pending until a test says how they ended.

use std::fs::{self, File};
use std::process::Command;
use std::sync::LazyLock;

use redoubt_kit::{Invocation, Output, Process, free_port, scratch_dir, tool, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{EVERYTHING, REPLICAS, isolated, items, openssl, text};

static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);

struct Cluster {
    servers: Vec<Process>,
    dir: TempDir,
}

impl Cluster {
    fn start() -> Self {
        let (dir, [store, peers, api]) = (scratch_dir(), [(); 3].map(|()| free_port()));
        let key = "req -x509 -newkey rsa:2048 -nodes -subj /CN=api -keyout api.key -out api.crt";
        openssl(dir.path(), &format!("{key} -addext subjectAltName=IP:127.0.0.1"));
        fs::write(dir.path().join("tokens.csv"), "test-token,tester,1,system:masters\n").unwrap();
        let server = json!({ "server": format!("https://127.0.0.1:{api}"), "certificate-authority": "api.crt" });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": server }],
            "users": [{ "name": "test", "user": { "token": "test-token" } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        fs::write(dir.path().join("kubeconfig"), config.to_string()).unwrap();

        let (store, peers) = (format!("http://127.0.0.1:{store}"), format!("http://127.0.0.1:{peers}"));
        let mut cluster = Self { servers: Vec::new(), dir };
        cluster.serve(
            "etcd",
            &format!(
                "--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} \
                 --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
            ),
        );
        cluster.serve(
            "kube-apiserver",
            &format!(
                "--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api} \
                 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --token-auth-file=tokens.csv \
                 --tls-cert-file=api.crt --tls-private-key-file=api.key --service-account-issuer=test \
                 --service-account-key-file=api.key --service-account-signing-key-file=api.key"
            ),
        );
        wait_until("the API server", || {
            for (server, name) in cluster.servers.iter_mut().zip(["etcd", "kube-apiserver"]) {
                let log = cluster.dir.path().join(format!("{name}.log"));
                assert!(server.status().is_none(), "{}", fs::read_to_string(log).unwrap());
            }
            std::thread::sleep(std::time::Duration::from_millis(300));
            cluster.client("kubectl", &["get", "--raw", "/readyz"]).run().status.success()
        });
        cluster.serve(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false --controllers=deployment,replicaset,job,disruption \
             --flex-volume-plugin-dir=plugins",
        );
        cluster
    }

    fn serve(&mut self, name: &str, args: &str) {
        let log = File::create(self.dir.path().join(format!("{name}.log"))).unwrap();
        let mut command = Command::new(tool(name));
        command.args(args.split_whitespace()).current_dir(self.dir.path()).stdout(log.try_clone().unwrap()).stderr(log);
        self.servers.push(Process::spawn(&mut command));
    }

    fn client(&self, name: &str, args: &[&str]) -> Invocation {
        isolated(name, args).env("KUBECONFIG", self.dir.path().join("kubeconfig"))
    }
}

/// Admits only pods that meet the restricted security level.
struct Namespace(&'static str);

impl Namespace {
    fn create(name: &'static str) -> Self {
        let namespace = Self(name);
        namespace.kubectl(&["create", "namespace", name]);
        let levels = ["enforce", "warn"].map(|mode| format!("pod-security.kubernetes.io/{mode}=restricted"));
        namespace.kubectl(&["label", "namespace", name, &levels[0], &levels[1]]);
        namespace
    }

    #[track_caller]
    fn kubectl(&self, args: &[&str]) -> Output {
        CLUSTER.client("kubectl", args).args(["--namespace", self.0]).run().assert_success().clone()
    }

    /// Installs or upgrades the release `dr`.
    #[track_caller]
    fn install(&self, values: &[&str]) -> Output {
        let helm = CLUSTER.client("helm", &["upgrade", "--install", "dr", "helm", "--namespace", self.0]);
        helm.args(values).run().assert_success().clone()
    }

    fn all(&self, kind: &str) -> Vec<Value> {
        items(&self.kubectl(&["get", kind, "--output", "json"]).json()[0]["items"]).to_vec()
    }

    #[track_caller]
    fn wait_for(&self, kind: &str, wanted: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut objects = Vec::new();
        wait_until(&format!("the {kind} of {}", self.0), || {
            std::thread::sleep(std::time::Duration::from_millis(300));
            objects = self.all(kind);
            wanted(&objects)
        });
        objects
    }

    /// Waits for a pending pod, and reports as a kubelet would that it has failed.
    fn fail_next_pod(&self, exit_code: u8) {
        let is_pending = |pod: &Value| pod["status"]["phase"] == "Pending";
        let pod = self.wait_for("pods", |pods| pods.iter().any(is_pending)).into_iter().find(is_pending).unwrap();
        let container = json!({
            "name": pod["spec"]["containers"][0]["name"], "image": "redoubt", "imageID": "", "ready": false,
            "restartCount": 0, "state": { "terminated": { "exitCode": exit_code } },
        });
        let status = json!({ "status": { "phase": "Failed", "containerStatuses": [container] } }).to_string();
        self.kubectl(&["patch", "pod", text(&pod["metadata"]["name"]), "--subresource=status", "--patch", &status]);
    }
}

#[test]
fn every_pod_is_admitted_at_the_restricted_level() {
    let namespace = Namespace::create("everything");
    // A ServiceMonitor needs the Prometheus operator's resource definition.
    let values = [EVERYTHING[0], EVERYTHING[1], "--set", "serviceMonitor.enabled=false"];
    let installed = namespace.install(&values);
    assert!(!installed.mentions("Warning"), "{installed}");
    namespace.kubectl(&["create", "job", "now", "--from=cronjob/dr-redoubt-dry-run"]);
    for pod in namespace.wait_for("pods", |pods| pods.len() == 3) {
        assert_eq!(pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"], true);
    }
    let role = &namespace.all("serviceaccounts")[0]["metadata"]["annotations"]["eks.amazonaws.com/role-arn"];
    assert_eq!(role, "arn:aws:iam::123456789012:role/dr");

    // The level is really being checked.
    let lax = namespace.install(&[&values[..], &["--set", "securityContext.allowPrivilegeEscalation=true"]].concat());
    assert!(lax.mentions("would violate PodSecurity"), "{lax}");
}

#[test]
fn an_upgrade_keeps_the_tokens_and_an_uninstall_keeps_the_store() {
    let namespace = Namespace::create("upgrade");
    let tokens = || namespace.kubectl(&["get", "secret", "dr-redoubt-tokens", "--output=jsonpath={.data}"]).stdout;
    namespace.install(&[]);
    let before = tokens();
    namespace.install(&["--set", "daemon.settings.max_running_jobs=2"]);
    assert!(before.contains("operator") && tokens() == before);
    assert_eq!(namespace.all("deployments")[0]["metadata"]["generation"], 2, "new settings must replace the pod");

    CLUSTER.client("helm", &["uninstall", "dr", "--namespace", namespace.0]).run().assert_success();
    assert!(namespace.all("persistentvolumeclaims")[0]["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn a_release_grows_to_three_replicas_under_a_budget_and_goes_back() {
    let namespace = Namespace::create("replicas");
    namespace.install(&[]);
    let installed = namespace.install(&[REPLICAS[0], REPLICAS[1], "--set", "daemon.relayPersistence.enabled=true"]);
    assert!(installed.mentions("redoubt replicas list") && !installed.mentions("Warning"), "{installed}");
    let is_replica = |pod: &Value| pod["spec"]["topologySpreadConstraints"].is_array();
    // No pod ever becomes ready, so the rolling update keeps the old one.
    let pods = namespace.wait_for("pods", |pods| pods.iter().any(is_replica));
    let pod = pods.iter().find(|pod| is_replica(pod)).unwrap();
    for constraint in items(&pod["spec"]["topologySpreadConstraints"]) {
        let selector = constraint["labelSelector"]["matchLabels"].as_object().unwrap();
        assert!(selector.iter().all(|(name, value)| pod["metadata"]["labels"][name] == *value), "{constraint}");
    }
    namespace.wait_for("poddisruptionbudgets", |budgets| {
        json!([budgets[0]["status"]["expectedPods"], budgets[0]["status"]["desiredHealthy"]]) == json!([3, 2])
    });
    assert!(namespace.all("persistentvolumeclaims")[0]["metadata"]["deletionTimestamp"].is_null());

    namespace.install(&["--reset-values"]);
    assert_eq!(namespace.all("deployments")[0]["spec"]["strategy"], json!({ "type": "Recreate" }));
    assert!(namespace.all("poddisruptionbudgets").is_empty());
}

#[test]
fn the_job_is_retried_after_a_fault_but_not_after_a_refusal_until_its_flags_change() {
    let namespace = Namespace::create("job");
    let values = "daemon.enabled=false,job.enabled=true,job.storage=s3://dr-logs/redo,job.sinkUri=mysql://db/";
    namespace.install(&["--set", values]);
    namespace.fail_next_pod(3);
    namespace.fail_next_pod(2);
    let gave_up = |job: &Value| items(&job["status"]["conditions"]).iter().any(|c| c["reason"] == "PodFailurePolicy");
    namespace.wait_for("jobs", |jobs| gave_up(&jobs[0]));
    assert_eq!(namespace.all("pods").len(), 2);

    namespace.install(&["--set", values, "--set", "job.args={--skip-ddl=1}"]);
    namespace.wait_for("pods", |pods| pods.iter().any(|pod| pod["spec"].to_string().contains("--skip-ddl=1")));
}
