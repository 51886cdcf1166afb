<!-- The embedded engine's settings. Its defaults are for a machine that it has to itself. -->
<clickhouse>
    <!-- No cap on the whole: the engine would hold the entire process against it, live sessions too, and then
         refuse inserts. Each part has a bound instead. That of queries is in embedded.py. -->
    <max_server_memory_usage_to_ram_ratio>0</max_server_memory_usage_to_ram_ratio>
    <memory_worker_dynamic_hard_limit>0</memory_worker_dynamic_hard_limit>
    <memory_worker_period_ms>1000</memory_worker_period_ms>
    <merges_mutations_memory_usage_soft_limit>134217728</merges_mutations_memory_usage_soft_limit>

    <mark_cache_size>33554432</mark_cache_size>
    <index_mark_cache_size>8388608</index_mark_cache_size>
    <primary_index_cache_size>33554432</primary_index_cache_size>
    <statistics_cache_size>8388608</statistics_cache_size>
    <query_condition_cache_size>8388608</query_condition_cache_size>
    <compiled_expression_cache_size>8388608</compiled_expression_cache_size>
    <!-- These two would hold traces' text, even after it is deleted. -->
    <columns_cache_size>0</columns_cache_size>
    <uncompressed_cache_size>0</uncompressed_cache_size>

    <background_pool_size>2</background_pool_size>
    <max_thread_pool_free_size>16</max_thread_pool_free_size>

    <merge_tree>
        <!-- Inserts are small and many. Merging more parts at once writes each row again fewer times. -->
        <merge_selector_base>20</merge_selector_base>
        <!-- A merge holds a block of each of its parts. -->
        <merge_max_block_size_bytes>1048576</merge_max_block_size_bytes>
        <!-- A deletion takes two of the four places at most, or inserts would wait for merges. -->
        <number_of_free_entries_in_pool_to_execute_mutation>3</number_of_free_entries_in_pool_to_execute_mutation>
        <!-- Replaced parts leave the disk within seconds, which a deletion waits for. -->
        <cleanup_delay_period>1</cleanup_delay_period>
        <max_cleanup_delay_period>3</max_cleanup_delay_period>
        <cleanup_delay_period_random_add>1</cleanup_delay_period_random_add>
        <!-- So what replaces them is synced first, or a power cut could lose old spans. -->
        <min_compressed_bytes_to_fsync_after_merge>1048576</min_compressed_bytes_to_fsync_after_merge>
    </merge_tree>
</clickhouse>
