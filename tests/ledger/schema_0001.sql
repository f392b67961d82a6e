-- A ledger of schema 0001, as SQLite dumps it. It stands for users' databases: never edit it.
BEGIN TRANSACTION;
CREATE TABLE ciel_approvals (
	tenant_id TEXT NOT NULL,
	id TEXT NOT NULL,
	lookup TEXT,
	key_hash TEXT NOT NULL,
	fingerprint TEXT NOT NULL,
	status TEXT NOT NULL,
	tool TEXT NOT NULL,
	user_id TEXT,
	session_id TEXT,
	run_id TEXT,
	repeats TEXT,
	requested_at DATETIME NOT NULL,
	expires_at DATETIME NOT NULL,
	decided_at DATETIME,
	decided_by TEXT,
	reason TEXT,
	arguments TEXT NOT NULL,
	PRIMARY KEY (tenant_id, id)
);
INSERT INTO "ciel_approvals" VALUES('acme','276eb848d86e0c05',NULL,'111c14be327a2efe860d0017312e40e2b644c455997f217f3484c0013286d848','e860516878a3ae95cd87c17095602675fa0b0d14d9a7c105b51847cc94b87463','denied','refund','u1','s1','b8e820d4bac7f59c0f24b766f4ebf32e',NULL,'2026-12-25 07:42:32.693684','2027-01-01 07:42:32.693684','2026-12-25 07:42:32.716420','manager','Año \u005c \u0000','{"order":"A1","cents":100}');
INSERT INTO "ciel_approvals" VALUES('acme','edb1673efe026905',NULL,'33e16bc480019ee4a86b6fb0c02650dad76f1f880c37c0f56aed865a18a7fcca','d194c6df93dd22a92105cc04f6bd5662a37690c705ea3678aec41670dbce2e57','approved','refund','u1',NULL,NULL,NULL,'2026-12-25 07:42:32.727850','2027-01-01 07:42:32.727850','2026-12-25 07:42:32.739439','manager',NULL,'{"order":"paid","cents":100}');
INSERT INTO "ciel_approvals" VALUES('acme','384a7925821dd3c3','e8006c65f3281e355141a2d1653a34106b90938f28c0462adea23a599b7a0fd6','f8d68f4e9e36c65c6d25f814993a518d09aeb57feef5dd7fab8632dc84506c48','e8006c65f3281e355141a2d1653a34106b90938f28c0462adea23a599b7a0fd6','approved','refund','u1',NULL,NULL,NULL,'2026-12-25 07:42:32.771444','2027-01-01 07:42:32.771444','2026-12-25 07:42:32.779180','manager',NULL,'{"order":"approved","cents":100}');
INSERT INTO "ciel_approvals" VALUES('acme','6762a635d1af8f84',NULL,'a6cba664e240820d12ff3a209ba3686ec5fbe3351cc43f3c6fc52ac519cdb4f8','e860516878a3ae95cd87c17095602675fa0b0d14d9a7c105b51847cc94b87463','pending','refund','u1','s1','50d91c718c3ccbc7d3419f701bd4b74e',NULL,'2026-12-25 07:42:32.809944','2027-01-01 07:42:32.809944',NULL,NULL,NULL,'{"order":"A1","cents":100}');
CREATE TABLE ciel_audit (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	at DATETIME NOT NULL,
	tenant_id TEXT NOT NULL,
	user_id TEXT,
	session_id TEXT,
	run_id TEXT,
	tool TEXT NOT NULL,
	idempotency_key TEXT NOT NULL,
	approval_id TEXT,
	approver TEXT,
	outcome TEXT NOT NULL,
	replayed BOOLEAN NOT NULL,
	duration_ms DOUBLE,
	lease_until DATETIME,
	error TEXT,
	arguments TEXT NOT NULL
);
INSERT INTO "ciel_audit" VALUES(1,'2026-12-25 07:42:32.706526','acme','u1','s1','b8e820d4bac7f59c0f24b766f4ebf32e','refund','b8e820d4bac7f59c0f24b766f4ebf32e-1-0','276eb848d86e0c05',NULL,'approval_pending',0,1.29348020000179531052e+01,NULL,'The tool has not run: the call is waiting for a person''s approval.','{"order":"A1","cents":100}');
INSERT INTO "ciel_audit" VALUES(2,'2026-12-25 07:42:32.732754','acme','u1',NULL,NULL,'refund','k','edb1673efe026905',NULL,'approval_pending',0,4.21211399952881,NULL,'The tool has not run: the call is waiting for a person''s approval.','{"order":"paid","cents":100}');
INSERT INTO "ciel_audit" VALUES(3,'2026-12-25 07:42:32.746891','acme','u1',NULL,NULL,'refund','k','edb1673efe026905','manager','ok',0,1.27054419999694800935e+01,NULL,NULL,'{"order":"paid","cents":100}');
INSERT INTO "ciel_audit" VALUES(4,'2026-12-25 07:42:32.776689','acme','u1',NULL,NULL,'refund','927cdc16cd93fd772950b398fd5ececd','384a7925821dd3c3',NULL,'approval_pending',0,5.409084999882907141e+00,NULL,'The tool has not run: the call is waiting for a person''s approval.','{"order":"approved","cents":100}');
INSERT INTO "ciel_audit" VALUES(5,'2026-12-25 07:42:32.811190','acme','u1','s1','50d91c718c3ccbc7d3419f701bd4b74e','refund','50d91c718c3ccbc7d3419f701bd4b74e-1-0','6762a635d1af8f84',NULL,'approval_pending',0,1.34913600049912929534e+00,NULL,'The tool has not run: the call is waiting for a person''s approval.','{"order":"A1","cents":100}');
INSERT INTO "ciel_audit" VALUES(6,'2026-12-25 07:42:32.825933','',NULL,NULL,NULL,'nonesuch','a7fa6c071cb022caf6b4fa4714516119',NULL,NULL,'unknown_tool',0,1.35587800014036474749e+00,NULL,'There is no tool named ''nonesuch''. The tools are: refund.','{}');
CREATE TABLE ciel_calls (
	tenant_id TEXT NOT NULL,
	key_hash TEXT NOT NULL,
	fingerprint TEXT NOT NULL,
	run_id TEXT,
	repeatable BOOLEAN NOT NULL,
	attempt INTEGER NOT NULL,
	claimed_at DATETIME NOT NULL,
	lease_until DATETIME NOT NULL,
	result TEXT,
	PRIMARY KEY (tenant_id, key_hash)
);
INSERT INTO "ciel_calls" VALUES('acme','33e16bc480019ee4a86b6fb0c02650dad76f1f880c37c0f56aed865a18a7fcca','d194c6df93dd22a92105cc04f6bd5662a37690c705ea3678aec41670dbce2e57',NULL,0,1,'2026-12-25 07:42:32.746891','2026-12-25 07:42:32.758694','{"id":"call_dda894e0037ea6b14d8c184b5d882df1","name":"refund","data":{"refunded":100},"text":"{\"refunded\":100}","media":[],"error":null,"error_kind":null,"duration_ms":12.70544199996948,"metadata":{"approval_id":"edb1673efe026905","decided_by":"manager"}}');
CREATE TABLE ciel_ledger_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT ciel_ledger_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "ciel_ledger_version" VALUES('0001');
CREATE TABLE ciel_runs (
	tenant_id TEXT NOT NULL,
	run_id TEXT NOT NULL,
	version INTEGER NOT NULL,
	status TEXT,
	updated_at DATETIME NOT NULL,
	state TEXT NOT NULL,
	PRIMARY KEY (tenant_id, run_id)
);
INSERT INTO "ciel_runs" VALUES('acme','b8e820d4bac7f59c0f24b766f4ebf32e',2,'waiting','2026-12-25 07:42:32.711063','{"format":1,"run_id":"b8e820d4bac7f59c0f24b766f4ebf32e","tenant_id":"acme","session_id":"s1","user":"u1","metadata":{},"max_turns":10,"suggested":[],"messages":[{"role":"user","content":"Refund A1."},{"role":"assistant","content":"","tool_calls":[{"id":"call_1","name":"refund","arguments":{"order":"A1"}}]}],"results":[],"answers":[{"id":"call_1","name":"refund","data":null,"text":"Error: The tool has not run: the call is waiting for a person''s approval.","media":[],"error":"The tool has not run: the call is waiting for a person''s approval.","error_kind":"approval_pending","duration_ms":12.934802000017953,"metadata":{"approval_id":"276eb848d86e0c05","arguments":{"order":"A1","cents":100}}}],"usage":{"input_tokens":0,"output_tokens":0,"cached_tokens":0},"turn":1,"version":2,"status":"waiting"}');
INSERT INTO "ciel_runs" VALUES('acme','50d91c718c3ccbc7d3419f701bd4b74e',2,'waiting','2026-12-25 07:42:32.812157','{"format":1,"run_id":"50d91c718c3ccbc7d3419f701bd4b74e","tenant_id":"acme","session_id":"s1","user":"u1","metadata":{},"max_turns":10,"suggested":[],"messages":[{"role":"user","content":"Refund A1."},{"role":"assistant","content":"","tool_calls":[{"id":"call_1","name":"refund","arguments":{"order":"A1"}}]}],"results":[],"answers":[{"id":"call_1","name":"refund","data":null,"text":"Error: The tool has not run: the call is waiting for a person''s approval.","media":[],"error":"The tool has not run: the call is waiting for a person''s approval.","error_kind":"approval_pending","duration_ms":1.3491360004991293,"metadata":{"approval_id":"6762a635d1af8f84","arguments":{"order":"A1","cents":100}}}],"usage":{"input_tokens":0,"output_tokens":0,"cached_tokens":0},"turn":1,"version":2,"status":"waiting"}');
CREATE UNIQUE INDEX ciel_approvals_lookup ON ciel_approvals (tenant_id, lookup);
CREATE INDEX ciel_approvals_inbox ON ciel_approvals (status, tenant_id, expires_at);
CREATE UNIQUE INDEX ciel_approvals_key ON ciel_approvals (tenant_id, key_hash);
CREATE INDEX ciel_audit_tenant ON ciel_audit (tenant_id, id);
CREATE INDEX ciel_audit_at ON ciel_audit (at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('ciel_audit',6);
COMMIT;
