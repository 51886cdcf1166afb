<!-- Anyone who can open Grafana can send any query as this user. These tables hold no prompts or results. -->
<clickhouse>
    <users>
        <grafana>
            <password from_env="GRAFANA_PASSWORD"/>
            <networks><ip>::/0</ip></networks>
            <profile>default</profile>
            <quota>default</quota>
            <grants>
                <query>GRANT SELECT ON loopstop.sessions</query>
                <query>GRANT SELECT ON loopstop.examinations</query>
                <query>GRANT SELECT ON loopstop.loops</query>
            </grants>
        </grafana>
    </users>
</clickhouse>
